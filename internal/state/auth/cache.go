package auth

import (
	"container/list"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

const (
	// tokenCacheBytes holds about 50,000 simple tokens.
	tokenCacheBytes = 16 << 20
	// cachedTokenBytes is what an entry costs apart from its strings.
	cachedTokenBytes = 240
)

// tokenCache remembers verified tokens until they expire. It saves checking a
// signature on each request, and records how far use has extended a simple
// token. When full it drops the least recently used, which is then good only
// until the expiry written in it; after that its client logs in again.
type tokenCache struct {
	limitBytes int
	size       prometheus.Gauge
	evictions  prometheus.Counter

	mu      sync.Mutex
	bytes   int
	byToken map[string]*list.Element
	byUse   list.List // of *cachedToken, most recent first
}

type cachedToken struct {
	token string
	claims
}

func (t *cachedToken) bytes() int { return cachedTokenBytes + len(t.token) + len(t.user) }

func newTokenCache(limitBytes int, metrics prometheus.Registerer) *tokenCache {
	return &tokenCache{
		limitBytes: limitBytes,
		byToken:    map[string]*list.Element{},
		size: promauto.With(metrics).NewGauge(prometheus.GaugeOpts{
			Name: "tenure_auth_token_cache_bytes",
			Help: "Memory held for recently used tokens.",
		}),
		evictions: promauto.With(metrics).NewCounter(prometheus.CounterOpts{
			Name: "tenure_auth_token_cache_evictions_total",
			Help: "Unexpired tokens dropped because the cache was full.",
		}),
	}
}

// use returns a live token's claims. A positive extension restarts its life.
func (c *tokenCache) use(token string, extension time.Duration) (claims, bool) {
	now := time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.byToken[token]
	if e == nil || !now.Before(entry(e).expires) {
		return claims{}, false
	}
	if extension > 0 {
		entry(e).expires = now.Add(extension)
	}
	c.byUse.MoveToFront(e)
	return entry(e).claims, true
}

func (c *tokenCache) add(token string, verified claims) {
	now := time.Now()
	added := &cachedToken{token: strings.Clone(token), claims: verified}
	c.mu.Lock()
	defer c.mu.Unlock()
	if e := c.byToken[token]; e != nil {
		c.remove(e)
	}
	c.byToken[added.token] = c.byUse.PushFront(added)
	c.bytes += added.bytes()
	for e := c.byUse.Back(); e != nil; e = c.byUse.Back() {
		if now.Before(entry(e).expires) {
			if c.bytes <= c.limitBytes {
				break
			}
			c.evictions.Inc()
		}
		c.remove(e)
	}
	c.size.Set(float64(c.bytes))
}

func (c *tokenCache) remove(e *list.Element) {
	delete(c.byToken, entry(e).token)
	c.bytes -= entry(e).bytes()
	c.byUse.Remove(e)
}

func entry(e *list.Element) *cachedToken { return e.Value.(*cachedToken) }

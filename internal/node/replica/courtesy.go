package replica

import "time"

const (
	// A light command is held up if it takes longer than lightPatience, and
	// lightSlowdown times longer than the quickest do. On a slow disk it pays for
	// two syncs at most, so only the bytes ahead of it can make it three.
	lightPatience = 25 * time.Millisecond
	lightSlowdown = 3
	// A flood then has this part of the window's bytes, for courtesyTime.
	courteousPart = 4
	courtesyTime  = 2 * time.Second
)

// courtesy narrows a full window while its bytes hold up light commands. Those
// never wait for the window, but they follow it through the log. Where the time
// goes to the bytes, a narrower window costs the flood little.
type courtesy struct {
	// quickest falls at once, and rises slowly.
	quickest time.Duration
	until    time.Duration
	active   bool
}

// observe takes a command that was answered just now.
func (c *courtesy) observe(req *Request, now time.Duration) {
	if took := now - req.sentAt; req.share.light {
		if c.quickest == 0 || took < c.quickest {
			c.quickest = took
		}
		c.quickest += (took - c.quickest) / 32
		if took > max(lightPatience, lightSlowdown*c.quickest) {
			c.until = now + courtesyTime
		}
	}
	c.active = now < c.until
}

package testbed

import "github.com/tenure-db/tenure/internal/tools/network"

// Shape describes one direction of a link: its delay and its bandwidth.
type Shape = network.Shape

// Cut silently drops peer traffic between a and b, in both directions, until
// Heal. Clients still reach both. Like all that follows, it needs Options.Proxy.
func (c *Cluster) Cut(a, b *Member) {
	c.t.Helper()
	c.CutDials(a, b)
	c.CutDials(b, a)
}

// CutDials is Cut for only the connections that dialer makes, as a firewall in
// front of target would.
func (c *Cluster) CutDials(dialer, target *Member) {
	c.t.Helper()
	c.proxies().Cut(dialer.host, target.host)
}

// Isolate cuts m off from every other member.
func (c *Cluster) Isolate(m *Member) {
	c.t.Helper()
	for _, other := range c.Others(m) {
		c.Cut(m, other)
	}
}

// Heal undoes every cut, and closes the connections that lost data to one. Shapes stay.
func (c *Cluster) Heal() {
	c.t.Helper()
	c.proxies().Heal()
}

// Shape sets how peer traffic travels from one member to another, on all their
// connections, open or new. The other direction keeps its own shape.
func (c *Cluster) Shape(from, to *Member, shape Shape) {
	c.t.Helper()
	c.proxies().Shape(from.host, to.host, shape)
}

// ShapeLinks shapes both directions of each link between m and another member.
func (c *Cluster) ShapeLinks(m *Member, shape Shape) {
	c.t.Helper()
	for _, other := range c.Others(m) {
		c.Shape(m, other, shape)
		c.Shape(other, m, shape)
	}
}

func (c *Cluster) proxies() *network.Network {
	c.t.Helper()
	if c.network == nil {
		c.t.Fatal("cutting or shaping a link needs Options.Proxy")
	}
	return c.network
}

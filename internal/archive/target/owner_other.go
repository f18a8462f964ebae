//go:build !unix

package target

func (*directory) giveToOwner(string) {}

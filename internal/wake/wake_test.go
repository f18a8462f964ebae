package wake

import "testing"

func TestRaisingTwiceWakesTheReceiverOnce(t *testing.T) {
	s := NewSignal()
	s.Raise()
	s.Raise()
	if len(s) != 1 {
		t.Errorf("the signal holds %d tokens", len(s))
	}
}

func TestBroadcastWakesOnlyThoseAlreadyWaiting(t *testing.T) {
	var b Broadcast
	b.Raise()
	first, second := b.Next(), b.Next()
	b.Raise()
	<-first
	<-second
	select {
	case <-b.Next():
		t.Error("a later waiter was woken by an earlier Raise")
	default:
	}
}

package watch

import "testing"

func TestPublishingGoesOnWhileAStreamHoldsTheLock(t *testing.T) {
	m := newMember(t, Options{RingBytes: 1})
	s := m.watch(Request{Key: keyA})
	m.hub.lock()
	m.write("a=1")
	m.muted = true
	m.write("a=2")
	m.muted = false
	m.publish(m.machine.View(), nil)
	m.write("b=1")
	m.hub.unlock()
	m.expect(s, "0: a=1@2", "0: a=2@3")
}

func TestWatchesTakeUpAViewWhenReadsDo(t *testing.T) {
	m := newMember(t, Options{})
	early := m.watch(Request{Key: keyA})
	m.muted = true
	events := m.write("a=1")

	m.hub.Prepare(m.machine.View(), events)
	early.RequestProgress()
	m.expect(early, "-1: progress 1")

	m.view.Store(m.machine.View())
	late := m.watch(Request{Key: keyA})
	late.RequestProgress()
	m.expect(late, "-1: progress 2")
	m.expect(early, "0: a=1@2")
}

package network

import (
	"context"
	"io"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// connect returns the two ends of a new stream on l. It must run in a synctest bubble.
func connect(t *testing.T, l *line) (sender, receiver net.Conn) {
	sender, src := net.Pipe()
	dst, receiver := net.Pipe()
	s := newStream(l, src, dst)
	context.AfterFunc(t.Context(), func() {
		_ = src.Close()
		_ = dst.Close()
	})
	go func() { _ = s.send(t.Context()) }()
	go func() { _ = s.deliver(t.Context(), func() error { return nil }) }()
	return sender, receiver
}

// transfer returns how long size bytes take over a new stream.
func transfer(t *testing.T, l *line, size int64) time.Duration {
	sender, receiver := connect(t, l)
	start := time.Now()
	go func() { _, _ = sender.Write(make([]byte, size)) }()
	if _, err := io.CopyN(io.Discard, receiver, size); err != nil {
		t.Error(err)
	}
	return time.Since(start)
}

func TestDelayIsPaidOnceAndNotByEveryChunk(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := &line{shape: Shape{Delay: 250 * time.Millisecond}}
		if took := transfer(t, l, 1<<20); took != 250*time.Millisecond {
			t.Errorf("1 MiB took %v, want the delay", took)
		}
	})
}

func TestConnectionsShareTheBandwidth(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := &line{shape: Shape{BitsPerSecond: 8_000_000}}
		var transfers sync.WaitGroup
		for range 2 {
			transfers.Go(func() {
				if took := transfer(t, l, 1_000_000); took < 1950*time.Millisecond || took > 2*time.Second {
					t.Errorf("one of two megabytes took %v at 1 MB/s", took)
				}
			})
		}
		transfers.Wait()
	})
}

func TestSmallMessageWaitsOnlyForTheRoutersQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := &line{shape: Shape{BitsPerSecond: 8_000_000}}
		var bulk sync.WaitGroup
		bulk.Go(func() { transfer(t, l, 2_000_000) })
		time.Sleep(time.Second)
		if took := transfer(t, l, 100); took < routerQueue || took > 2*routerQueue {
			t.Errorf("beside a full line a small message took %v, want about %v", took, routerQueue)
		}
		bulk.Wait()
	})
}

func TestSenderBlocksWhenTheWindowIsFull(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sender, _ := connect(t, &line{})
		_ = sender.SetWriteDeadline(time.Now().Add(time.Minute))
		if written, _ := sender.Write(make([]byte, 4*windowBytes)); written > windowBytes+maxChunkBytes {
			t.Errorf("the stream took %d bytes that nobody read", written)
		}
	})
}

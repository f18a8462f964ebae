package backend

import (
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

func requestedMicros(t *testing.T, values ...string) (int64, error) {
	ctx, err := New(nil, nil, 0).WithRequestedTTL(metadata.NewIncomingContext(t.Context(), metadata.MD{ttlMetadata: values}))
	if err != nil {
		return 0, err
	}
	return requestedTTL(ctx).Micros, nil
}

func TestTTLIsADurationOrSecondsAndIsNeverRoundedDown(t *testing.T) {
	for text, want := range map[string]int64{
		"50ms": 50e3, "1m30s": 90e6, "5": 5e6, "0.25": 250e3, "50000001ns": 50_001, "9000000000": 9e15,
	} {
		if got, err := requestedMicros(t, text, text); got != want || err != nil {
			t.Errorf("%q gave %d µs, %v; want %d", text, got, err, want)
		}
	}
}

func TestBadTTLIsRefusedInAShortMessage(t *testing.T) {
	for _, values := range [][]string{
		{""}, {"."}, {"0"}, {"49ms"}, {"-5"}, {"-5s"}, {"soon"}, {"5 s"}, {"1e3"}, {"1m30"}, {"NaN"}, {"9000000001"},
		{strings.Repeat("9", 4000)}, {"1s", "2s"},
	} {
		_, err := requestedMicros(t, values...)
		if status.Code(err) != codes.InvalidArgument || len(err.Error()) > 250 {
			t.Errorf("%.20q gave %v", values, err)
		}
	}
}

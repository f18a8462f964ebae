package tenuretest_test

import (
	"context"
	"fmt"

	"github.com/tenure-db/tenure/tenuretest"
)

func Example() {
	t := new(exampleT) // In a test, this is its *testing.T.
	defer t.end()

	cluster := tenuretest.Start(t, 3)
	client := cluster.Client()
	ctx := context.Background()

	cluster.Stop(0)
	if _, err := client.Put(ctx, "survivors", "two"); err != nil {
		t.Fatalf("without member 0: %v", err)
	}

	cluster.Restart(0)
	cluster.Stop(1)
	got, err := client.Get(ctx, "survivors")
	if err != nil {
		t.Fatalf("without member 1: %v", err)
	}
	fmt.Println(string(got.Kvs[0].Value))
	// Output: two
}

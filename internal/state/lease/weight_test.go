package lease

import (
	"errors"
	"testing"
)

func TestLeaseTakesNoMoreKeysThanOneBatchCanDelete(t *testing.T) {
	var table Table
	grant(t, &table, 1, 5, 0)
	grant(t, &table, 2, 5, 0)
	table.weigh(1, maxWeightBytes-keyOverheadBytes-1)
	if err := table.CheckAttach(1); err != nil {
		t.Fatalf("under the limit: %v", err)
	}
	table.Move([]byte("k"), 0, 1)
	if full, other := table.CheckAttach(1), table.CheckAttach(2); !errors.Is(full, ErrTooManyKeys) || other != nil {
		t.Fatalf("the full lease gives %v, and another %v", full, other)
	}
	table.Move([]byte("k"), 1, 2)
	table.Move([]byte("k"), 2, 0)
	if err := table.CheckAttach(1); err != nil || table.weights.Len() != 1 {
		t.Errorf("after detaching: %v, with %d weights kept", err, table.weights.Len())
	}
}

package store_test

import (
	"testing"

	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/storage/store/storetest"
)

func TestMemoryKeepsTheContract(t *testing.T) {
	storetest.Run(t, func(*testing.T) (store.Store, func() store.Store) {
		m := store.NewMemory()
		return m, func() store.Store {
			m.Crash()
			return m
		}
	})
}

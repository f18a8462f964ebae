package lease

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// fields reads the value of a row. After the first failure every read yields zero.
type fields struct {
	rest    []byte
	damaged bool
}

func (f *fields) take(n int64) []byte {
	if f.damaged || n < 0 || n > int64(len(f.rest)) {
		f.damaged = true
		return nil
	}
	b := f.rest[:n]
	f.rest = f.rest[n:]
	return b
}

func (f *fields) fixed() uint64 {
	if b := f.take(8); b != nil {
		return binary.BigEndian.Uint64(b)
	}
	return 0
}

func (f *fields) int() int64 {
	v, n := binary.Varint(f.rest)
	if n <= 0 || f.take(int64(n)) == nil {
		f.damaged = true
		return 0
	}
	return v
}

func (f *fields) bytes() []byte { return f.take(f.int()) }

// check returns an error unless the row was read to its end, and no further.
func (f *fields) check(key []byte) error {
	if f.damaged || len(f.rest) > 0 {
		return damagedRow(key)
	}
	return nil
}

func damagedRow(key []byte) error { return fmt.Errorf("lease: damaged row %.64x", key) }

func appendBytes[T string | []byte](b []byte, field T) []byte {
	return append(binary.AppendVarint(b, int64(len(field))), field...)
}

// scanRows calls visit with each row whose key starts with the given byte.
func scanRows(r store.Reader, subject byte, visit func(key, value []byte) error) error {
	it, err := r.Scan([]byte{subject}, []byte{subject + 1})
	if err != nil {
		return err
	}
	for ok := it.First(); ok && err == nil; ok = it.Next() {
		err = visit(it.Key(), it.Value())
	}
	return errors.Join(err, it.Close())
}

package wire

import (
	"encoding/binary"
	"errors"
	"math"
)

// ErrMalformed is the cause of every decoding failure.
var ErrMalformed = errors.New("malformed data")

// decoder consumes fields from a buffer. After the first failure every read
// yields zero, so callers check once, at the end.
type decoder struct {
	rest   []byte
	failed bool
}

func (d *decoder) fail() {
	d.rest = nil
	d.failed = true
}

func (d *decoder) take(n uint64) []byte {
	if n > uint64(len(d.rest)) {
		d.fail()
		return nil
	}
	b := d.rest[:n:n]
	d.rest = d.rest[n:]
	return b
}

func (d *decoder) byte() byte {
	if b := d.take(1); len(b) == 1 {
		return b[0]
	}
	return 0
}

func (d *decoder) fixed() uint64 {
	if b := d.take(8); len(b) == 8 {
		return binary.BigEndian.Uint64(b)
	}
	return 0
}

func (d *decoder) uint() uint64 {
	v, n := binary.Uvarint(d.rest)
	if n <= 0 {
		d.fail()
		return 0
	}
	d.rest = d.rest[n:]
	return v
}

func (d *decoder) int() int64 {
	v := d.uint()
	if v > math.MaxInt64 {
		d.fail()
		return 0
	}
	return int64(v)
}

func (d *decoder) bytes() []byte { return d.take(d.uint()) }

// count reads the length of a list whose items take at least itemBytes each,
// so that a false length cannot cause a large allocation.
func (d *decoder) count(itemBytes int) int {
	n := d.uint()
	if n > uint64(len(d.rest)/itemBytes) {
		d.fail()
		return 0
	}
	return int(n)
}

func (d *decoder) finish() error {
	if d.failed || len(d.rest) > 0 {
		return ErrMalformed
	}
	return nil
}

func appendBytes[T string | []byte](b []byte, field T) []byte {
	return append(binary.AppendUvarint(b, uint64(len(field))), field...)
}

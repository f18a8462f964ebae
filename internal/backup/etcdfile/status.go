package etcdfile

import (
	"crypto/sha256"
	"hash/crc32"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Status summarises a database as `etcdutl snapshot status` does, down to the
// names in its JSON.
type Status struct {
	// Hash is a CRC-32C of every bucket's name and rows.
	Hash     uint32 `json:"hash"`
	Revision int64  `json:"revision"`
	// TotalKey counts the live keys.
	TotalKey  int    `json:"totalKey"`
	TotalSize int64  `json:"totalSize"`
	Version   string `json:"version"`
}

// Status reads and checks the whole database. It holds a short digest of each
// live key, to count them.
func (db *DB) Status() (Status, error) {
	s := Status{Revision: db.Compacted, TotalSize: db.Size(), Version: db.Version}
	live := map[[16]byte]struct{}{}
	for _, bucket := range db.bolt.names {
		s.Hash = crc32.Update(s.Hash, castagnoli, []byte(bucket))
		err := db.bolt.each(bucket, func(name, value []byte) error {
			s.Hash = crc32.Update(crc32.Update(s.Hash, castagnoli, name), castagnoli, value)
			if bucket != keyBucket {
				return nil
			}
			c, key, err := parseChange(name, value)
			s.Revision = max(s.Revision, c.Revision)
			if digest := sha256.Sum256(key); c.Delete {
				delete(live, [16]byte(digest[:]))
			} else if key != nil {
				live[[16]byte(digest[:])] = struct{}{}
			}
			return err
		})
		if err != nil {
			return Status{}, err
		}
	}
	s.TotalKey = len(live)
	return s, nil
}

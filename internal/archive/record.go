package archive

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"filippo.io/age"
	"github.com/klauspost/compress/zstd"
)

// Every file is one or more records:
//
//	tenure-backup FORMAT ENCODING HEADER_BYTES BODY_BYTES \n
//	a header of JSON, which is never encrypted
//	the body
//	the SHA-256 of all the above
const (
	magic  = "tenure-backup"
	format = 1

	compressed = "zstd"
	encrypted  = "zstd+age"

	maxFirstLineBytes = 80
)

// Reasons for which a backup cannot be read.
var (
	ErrDamaged     = errors.New("the backup is damaged")
	ErrKey         = errors.New("cannot decrypt the backup")
	ErrNewerFormat = errors.New("the backup was written by a newer version of Tenure")
)

func damagedf(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrDamaged, fmt.Sprintf(format, args...))
}

// The options are constants, so these cannot fail. Two encoders let a segment
// pass a base, and a small window keeps each to a few MiB.
var (
	compressor = sync.OnceValue(func() *zstd.Encoder {
		encoder, _ := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(2), zstd.WithWindowSize(1<<20))
		return encoder
	})
	decompressor = sync.OnceValue(func() *zstd.Decoder {
		decoder, _ := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1))
		return decoder
	})
)

// record is a record whose checksum is right.
type record struct {
	encoding string
	body     []byte
	// sum is the checksum, in hexadecimal.
	sum string
}

// encodeRecord compresses the body, and encrypts it if there are recipients.
func encodeRecord(header any, body []byte, recipients []age.Recipient) (data []byte, sum string, err error) {
	text, err := json.Marshal(header)
	if err != nil {
		return nil, "", err
	}
	encoding := compressed
	body = compressor().EncodeAll(body, nil)
	if len(recipients) > 0 {
		encoding = encrypted
		body, err = encrypt(body, recipients)
		if err != nil {
			return nil, "", err
		}
	}
	data = make([]byte, 0, maxFirstLineBytes+len(text)+len(body)+sha256.Size)
	data = fmt.Appendln(data, magic, format, encoding, len(text), len(body))
	data = append(data, text...)
	data = append(data, body...)
	checksum := sha256.Sum256(data)
	return append(data, checksum[:]...), hex.EncodeToString(checksum[:]), nil
}

// fingerprint tells one set of recipients from another. It is empty for none.
func fingerprint(recipients []age.Recipient) string {
	if len(recipients) == 0 {
		return ""
	}
	var keys []string
	for _, recipient := range recipients {
		keys = append(keys, fmt.Sprint(recipient))
	}
	slices.Sort(keys)
	sum := sha256.Sum256([]byte(strings.Join(keys, "\n")))
	return hex.EncodeToString(sum[:8])
}

func encrypt(plain []byte, recipients []age.Recipient) ([]byte, error) {
	sealed := bytes.NewBuffer(make([]byte, 0, len(plain)+len(plain)/1024+4096))
	w, err := age.Encrypt(sealed, recipients...)
	if err != nil {
		return nil, err
	}
	_, err = w.Write(plain)
	err = errors.Join(err, w.Close())
	return sealed.Bytes(), err
}

// cutRecord decodes the first record of the named file's data, and its header into header.
func cutRecord(name string, data []byte, header any) (r record, rest []byte, err error) {
	line, _, _ := bytes.Cut(data[:min(len(data), maxFirstLineBytes)], []byte("\n"))
	var version, headerBytes, bodyBytes int
	_, err = fmt.Sscanf(string(line), magic+" %d %s %d %d", &version, &r.encoding, &headerBytes, &bodyBytes)
	if err != nil || headerBytes < 0 || bodyBytes < 0 {
		return r, nil, damagedf("%s holds something that is not a record", name)
	}
	bodyStart := len(line) + 1 + headerBytes
	bodyEnd := bodyStart + bodyBytes
	if max(headerBytes, bodyBytes) > len(data) || bodyEnd+sha256.Size > len(data) {
		return r, nil, damagedf("%s is cut short", name)
	}
	checksum := sha256.Sum256(data[:bodyEnd])
	if !bytes.HasPrefix(data[bodyEnd:], checksum[:]) {
		return r, nil, damagedf("%s fails its checksum", name)
	}
	// Later formats keep the first line and the checksum, so that damage is not taken for one of them.
	if version > format {
		return r, nil, fmt.Errorf("%w: %s has format %d, and this version reads up to %d", ErrNewerFormat, name, version, format)
	}
	if err := json.Unmarshal(data[len(line)+1:bodyStart], header); err != nil {
		return r, nil, damagedf("%s has an invalid header", name)
	}
	r.body = data[bodyStart:bodyEnd]
	r.sum = hex.EncodeToString(checksum[:])
	return r, data[bodyEnd+sha256.Size:], nil
}

// decrypt returns the body, still compressed.
func (r record) decrypt(name string, identities []age.Identity) ([]byte, error) {
	if r.encoding != encrypted {
		return r.body, nil
	}
	if len(identities) == 0 {
		return nil, fmt.Errorf("%w: %s is encrypted, so give its private key with --identity", ErrKey, name)
	}
	reader, err := age.Decrypt(bytes.NewReader(r.body), identities...)
	if _, wrong := errors.AsType[*age.NoIdentityMatchError](err); wrong {
		return nil, fmt.Errorf("%w: %s was encrypted for another key", ErrKey, name)
	}
	plain := bytes.NewBuffer(make([]byte, 0, len(r.body)+bytes.MinRead))
	if err == nil {
		_, err = io.Copy(plain, reader)
	}
	if err != nil {
		return nil, damagedf("%s: %v", name, err)
	}
	return plain.Bytes(), nil
}

// decompress reuses buffer's memory.
func decompress(name string, body, buffer []byte) ([]byte, error) {
	plain, err := decompressor().DecodeAll(body, buffer[:0])
	if err != nil {
		return nil, damagedf("%s: %v", name, err)
	}
	return plain, nil
}

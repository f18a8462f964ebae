package auth

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// A simple token is, in base64: a MAC of the rest, the stamp, the expiry in
// Unix milliseconds, a nonce that gives each login its own life, and the name.
const (
	macBytes   = 16
	nonceBytes = 8
	nameOffset = 8 + 8 + nonceBytes // within what the MAC covers
)

var simpleEncoding = base64.RawURLEncoding.Strict()

// simpleFormat signs tokens with the key that the cluster replicates.
type simpleFormat struct{}

func (simpleFormat) sign(s *State, c claims) (string, error) {
	if len(s.tokenKey) == 0 {
		return "", rpctypes.ErrGRPCAuthNotEnabled
	}
	body := make([]byte, nameOffset, nameOffset+len(c.user))
	binary.BigEndian.PutUint64(body, c.stamp)
	binary.BigEndian.PutUint64(body[8:], uint64(c.expires.UnixMilli()))
	rand.Read(body[16:])
	body = append(body, c.user...)
	return simpleEncoding.EncodeToString(append(mac(s.tokenKey, body), body...)), nil
}

func (simpleFormat) parse(s *State, token string) (claims, bool) {
	raw, err := simpleEncoding.DecodeString(token)
	if err != nil || len(raw) < macBytes+nameOffset {
		return claims{}, false
	}
	sum := raw[:macBytes]
	body := raw[macBytes:]
	stamp := binary.BigEndian.Uint64(body)
	if len(s.tokenKey) == 0 || !hmac.Equal(sum, mac(s.tokenKey, body)) {
		return claims{stamp: stamp}, false
	}
	expires := time.UnixMilli(int64(binary.BigEndian.Uint64(body[8:])))
	return claims{user: string(body[nameOffset:]), stamp: stamp, expires: expires}, true
}

func mac(key, body []byte) []byte {
	h := hmac.New(sha256.New, key)
	h.Write(body)
	return h.Sum(nil)[:macBytes]
}

package auth

import (
	"crypto"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// etcd sends this text, though rpctypes has no value for it.
var errVerifyOnly = status.Error(codes.Unknown, "auth: token signing attempted with verify-only key")

// jwtFormat reads and writes JSON Web Tokens with etcd's claims, so that a
// service that mints tokens for etcd can go on doing so.
type jwtFormat struct {
	method jwt.SigningMethod
	ttl    time.Duration
	// signKey is nil if only a public key was given.
	signKey, verifyKey any
}

type jwtClaims struct {
	Username string `json:"username"`
	// Revision is a float because other issuers may write any JSON number.
	Revision float64 `json:"revision"`
	jwt.RegisteredClaims
}

func newJWTFormat(spec string) (*jwtFormat, error) {
	options, err := parseJWTOptions(spec)
	if err != nil {
		return nil, err
	}
	f := &jwtFormat{method: jwt.GetSigningMethod(options["sign-method"]), ttl: defaultTTL}
	if text := options["ttl"]; text != "" {
		f.ttl, err = time.ParseDuration(text)
		if err != nil || f.ttl <= 0 {
			return nil, fmt.Errorf("ttl %q is not a positive duration, such as 5m", text)
		}
	}
	if err := f.loadKeys(options["priv-key"], options["pub-key"]); err != nil {
		return nil, err
	}
	if f.signKey != nil {
		// Parsing does not notice a key of the wrong size or curve for the method.
		if _, err := f.sign(nil, claims{}); err != nil {
			return nil, fmt.Errorf("priv-key cannot sign with %s: %w", f.method.Alg(), err)
		}
	}
	return f, nil
}

func parseJWTOptions(spec string) (map[string]string, error) {
	known := []string{"sign-method", "priv-key", "pub-key", "ttl"}
	options := map[string]string{}
	for option := range strings.FieldsFuncSeq(spec, func(r rune) bool { return r == ',' }) {
		name, value, ok := strings.Cut(option, "=")
		switch _, repeated := options[name]; {
		case !ok:
			return nil, fmt.Errorf("option %q is not of the form name=value", option)
		case !slices.Contains(known, name):
			return nil, fmt.Errorf("unknown option %q: use %s", name, strings.Join(known, ", "))
		case repeated:
			return nil, fmt.Errorf("option %s is given twice", name)
		}
		options[name] = value
	}
	return options, nil
}

func (f *jwtFormat) loadKeys(privatePath, publicPath string) error {
	var privateErr, publicErr error
	switch f.method.(type) {
	case *jwt.SigningMethodHMAC:
		secret, err := readKey("priv-key", privatePath, func(b []byte) ([]byte, error) { return b, nil })
		if secret == nil && err == nil {
			err = fmt.Errorf("%s needs priv-key, a file that holds the secret", f.method.Alg())
		}
		f.signKey = secret
		f.verifyKey = secret
		return err
	case *jwt.SigningMethodRSA, *jwt.SigningMethodRSAPSS:
		f.signKey, privateErr = readKey("priv-key", privatePath, jwt.ParseRSAPrivateKeyFromPEM)
		f.verifyKey, publicErr = readKey("pub-key", publicPath, jwt.ParseRSAPublicKeyFromPEM)
	case *jwt.SigningMethodECDSA:
		f.signKey, privateErr = readKey("priv-key", privatePath, jwt.ParseECPrivateKeyFromPEM)
		f.verifyKey, publicErr = readKey("pub-key", publicPath, jwt.ParseECPublicKeyFromPEM)
	case *jwt.SigningMethodEd25519:
		f.signKey, privateErr = readKey("priv-key", privatePath, jwt.ParseEdPrivateKeyFromPEM)
		f.verifyKey, publicErr = readKey("pub-key", publicPath, jwt.ParseEdPublicKeyFromPEM)
	default:
		return errors.New("sign-method must be EdDSA, or one of ES, RS, PS and HS followed by 256, 384 or 512")
	}
	if err := errors.Join(privateErr, publicErr); err != nil {
		return err
	}
	return f.pairKeys()
}

// pairKeys derives the public key from the private one, or checks that they agree.
func (f *jwtFormat) pairKeys() error {
	signer, canSign := f.signKey.(crypto.Signer)
	public, given := f.verifyKey.(interface{ Equal(crypto.PublicKey) bool })
	switch {
	case !canSign && !given:
		return errors.New("jwt needs priv-key, or pub-key to verify tokens that are issued elsewhere")
	case canSign && given && !public.Equal(signer.Public()):
		return errors.New("pub-key and priv-key are not a pair")
	case canSign:
		f.verifyKey = signer.Public()
	}
	return nil
}

// readKey returns nil for an empty path.
func readKey[K any](option, path string, parse func([]byte) (K, error)) (any, error) {
	if path == "" {
		return nil, nil
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", option, err)
	}
	if len(data) == 0 {
		return nil, fmt.Errorf("%s: %s is empty", option, path)
	}
	key, err := parse(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %s: %w", option, path, err)
	}
	return key, nil
}

func (f *jwtFormat) sign(_ *State, c claims) (string, error) {
	if f.signKey == nil {
		return "", errVerifyOnly
	}
	return jwt.NewWithClaims(f.method, jwtClaims{
		Username:         c.user,
		Revision:         float64(c.stamp),
		RegisteredClaims: jwt.RegisteredClaims{ExpiresAt: jwt.NewNumericDate(c.expires)},
	}).SignedString(f.signKey)
}

func (f *jwtFormat) parse(_ *State, token string) (claims, bool) {
	var parsed jwtClaims
	key := func(*jwt.Token) (any, error) { return f.verifyKey, nil }
	if _, err := jwt.ParseWithClaims(token, &parsed, key, jwt.WithValidMethods([]string{f.method.Alg()})); err != nil {
		return claims{}, false
	}
	c := claims{user: parsed.Username, stamp: uint64(min(max(parsed.Revision, 0), math.MaxInt64))}
	if parsed.ExpiresAt != nil {
		c.expires = parsed.ExpiresAt.Time
	} else {
		// The token never expires. This only says when to verify it again.
		c.expires = time.Now().Add(f.ttl)
	}
	return c, true
}

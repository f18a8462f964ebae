package config

import (
	"errors"
	"fmt"
	"math"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A kind is the syntax of a value, named as the help text shows it.
type kind string

const (
	kindBool     kind = "BOOL"
	kindNumber   kind = "N"
	kindBytes    kind = "BYTES"
	kindDuration kind = "DURATION"
	kindText     kind = "TEXT"
	kindPath     kind = "PATH"
	kindList     kind = "LIST"
	kindURLs     kind = "URLS"
)

// mayBeEmpty reports whether an empty flag stands for the default. For the
// other kinds it is more likely a shell variable that was never set.
func (k kind) mayBeEmpty() bool {
	return k == kindText || k == kindPath || k == kindList || k == kindURLs
}

// A value parses the text of one setting and stores the result.
type value struct {
	kind kind
	set  func(string) error
}

func parsed[T any](k kind, p *T, parse func(string) (T, error)) value {
	return value{k, func(s string) (err error) {
		*p, err = parse(s)
		return err
	}}
}

func text(p *string) value {
	return parsed(kindText, p, func(s string) (string, error) { return s, nil })
}

func path(p *string) value { return value{kindPath, text(p).set} }

func list(p *[]string) value {
	return parsed(kindList, p, func(s string) ([]string, error) { return split(s), nil })
}

func split(s string) []string {
	var items []string
	for item := range strings.SplitSeq(s, ",") {
		item = strings.TrimSpace(item)
		if item != "" && !slices.Contains(items, item) {
			items = append(items, item)
		}
	}
	return items
}

func oneOf(p *string, choices ...string) value {
	return parsed(kindText, p, func(s string) (string, error) {
		for _, c := range choices {
			if strings.EqualFold(s, c) {
				return c, nil
			}
		}
		return "", fmt.Errorf("want one of %s", strings.Join(choices, ", "))
	})
}

// either stores whether the second of two words was chosen.
func either(p *bool, off, on string) value {
	return parsed(kindText, p, func(s string) (bool, error) {
		var choice string
		err := oneOf(&choice, off, on).set(s)
		return choice == on, err
	})
}

func boolean(p *bool) value { return parsed(kindBool, p, parseBool) }

// parseBool takes the spellings of Go's flags and of YAML 1.1.
func parseBool(s string) (bool, error) {
	switch strings.ToLower(s) {
	case "true", "t", "1", "yes", "y", "on":
		return true, nil
	case "false", "f", "0", "no", "n", "off":
		return false, nil
	}
	return false, errors.New("want true or false")
}

type integer interface {
	int | int64 | uint32 | uint64
}

func number[T integer](p *T, lo, hi int64) value {
	return parsed(kindNumber, p, func(s string) (T, error) {
		n, ok := parseInt(s)
		if !ok || n < lo || n > hi {
			return 0, fmt.Errorf("want a whole number%s", between(lo, hi))
		}
		return T(n), nil
	})
}

func between(lo, hi int64) string {
	switch {
	case lo == math.MinInt64:
		return ""
	case hi == math.MaxInt64:
		return fmt.Sprintf(" of at least %d", lo)
	}
	return fmt.Sprintf(" from %d to %d", lo, hi)
}

var scientific = regexp.MustCompile(`^[+-]?[0-9]+(\.[0-9]+)?[eE]\+?[0-9]{1,2}$|^[+-]?[0-9]+\.00?$`)

// parseInt takes Go's integer syntax, and also whole numbers in the form
// 8.589934592e+09, which is how templating tools write large ones.
func parseInt(s string) (int64, bool) {
	if !scientific.MatchString(s) {
		n, err := strconv.ParseInt(s, 0, 64)
		return n, err == nil
	}
	r, ok := new(big.Rat).SetString(s)
	if !ok || !r.IsInt() || !r.Num().IsInt64() {
		return 0, false
	}
	return r.Num().Int64(), true
}

var byteUnits = map[string]int64{
	"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40,
	"Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30, "Ti": 1 << 40,
	"KB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12,
}

func size[T integer](p *T, lo, hi int64) value {
	return parsed(kindBytes, p, func(s string) (T, error) {
		digits := strings.TrimRight(s, "KMGTiB")
		unit, ok := byteUnits[s[len(digits):]]
		if !ok {
			digits = s
			unit = 1
		}
		n, ok := parseInt(strings.TrimSpace(digits))
		if !ok || n*unit/unit != n || n*unit < lo || n*unit > hi {
			return 0, fmt.Errorf("want a number of bytes%s, bare or with a unit as in 64MiB", between(lo, hi))
		}
		return T(n * unit), nil
	})
}

// duration takes a negative value for zero, as etcd does.
func duration(p *time.Duration) value {
	return parsed(kindDuration, p, func(s string) (time.Duration, error) {
		if d, err := time.ParseDuration(s); err == nil && d < 0 {
			return 0, nil
		}
		return parseDuration(s)
	})
}

func parseDuration(s string) (time.Duration, error) {
	d, err := time.ParseDuration(s)
	if err != nil || d < 0 {
		return 0, errors.New("want a duration with its unit, as in 300ms, 20s or 2h")
	}
	return d, nil
}

// counted is a duration that etcd takes as a bare count of some unit.
func counted(p *time.Duration, unit, most time.Duration) value {
	return parsed(kindNumber, p, func(s string) (time.Duration, error) {
		d, ok := parseCounted(s, unit)
		if !ok || d < unit || d > most {
			return 0, fmt.Errorf("want a whole number from 1 to %d, or a duration from %v to %v", most/unit, unit, most)
		}
		return d, nil
	})
}

func parseCounted(s string, unit time.Duration) (time.Duration, bool) {
	if n, ok := parseInt(s); ok {
		return time.Duration(n) * unit, n >= 0 && n <= int64(math.MaxInt64/unit)
	}
	d, err := parseDuration(s)
	return d, err == nil
}

package config

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// examples holds good and bad values of each kind.
var examples = map[kind][]string{
	kindBool:     {"true", "false", "1", "off", "maybe"},
	kindNumber:   {"0", "5", "20", "3000", "1e3", "-1", "x"},
	kindBytes:    {"0", "2097152", "64MiB", "-1", "1XB"},
	kindDuration: {"0", "1s", "90m", "-1s", "soon"},
	kindText:     {"a", "existing", "revision", "debug", "TLS1.3", "5m", "100", "x: #y"},
	kindPath:     {"/a", "b c", "null"},
	kindList:     {"a,b", "*", "default=http://localhost:1", "InitialCorruptCheck=true"},
	kindURLs:     {"http://127.0.0.1:1,http://[::1]:2", "unix:///s", "https://localhost:1", "ftp://x"},
}

func TestFlagsVariablesAndFileAgree(t *testing.T) {
	values := newLoader().values
	delete(values, configFile)
	names := slices.Sorted(maps.Keys(values))
	rapid.Check(t, func(rt *rapid.T) {
		var args, environ []string
		var file string
		for _, name := range rapid.SliceOfNDistinct(rapid.SampledFrom(names), 1, 4, rapid.ID).Draw(rt, "names") {
			text := rapid.SampledFrom(examples[values[name].kind]).Draw(rt, name)
			name = rapid.SampledFrom([]string{"", "experimental-"}).Draw(rt, "prefix") + name
			args = append(args, rapid.SampledFrom([]string{"-", "--"}).Draw(rt, "dashes")+name+"="+text)
			environ = append(environ, envName(name)+"="+text)
			file += fmt.Sprintf("%s: %q\n", name, text)
		}
		want, wantErr := Load(args, nil)
		check := func(source string, got *Config, err error) {
			if (err == nil) != (wantErr == nil) || !reflect.DeepEqual(got, want) {
				rt.Fatalf("%s gave %+v, %v\nflags gave %+v, %v", source, got, err, want, wantErr)
			}
		}
		got, err := Load(nil, environ)
		check("variables", got, err)
		got, err = Load(args, environ)
		check("both", got, err)
		got, err = loadFile(t, file)
		check("the file", got, err)
	})
}

// checkPromises asserts what Config's documentation tells other packages.
func checkPromises(t *testing.T, c *Config) {
	if c.Name == "" || c.DataDir == "" || c.QuotaBytes <= 0 || c.CacheBytes < 0 || c.MaxRequestBytes <= 0 ||
		c.Heartbeat <= 0 || c.ElectionTimeout < 5*c.Heartbeat || c.WatchProgressInterval <= 0 ||
		c.CompactPeriod < 0 || c.CompactRevisions < 0 || (c.CompactPeriod > 0 && c.CompactRevisions > 0) ||
		len(c.ListenClientURLs) == 0 || len(c.AdvertisePeerURLs) == 0 || len(c.Log.Outputs) == 0 {
		t.Fatalf("accepted an unusable configuration: %+v", c)
	}
}

func FuzzFlags(f *testing.F) {
	f.Add(strings.Join(strings.Fields(sampleAsFlags), " "))
	f.Add("-auto-compaction-retention=1e99 --cache-bytes=B -- - --log-outputs=,")
	f.Fuzz(func(t *testing.T, line string) {
		if strings.Contains(line, configFile) {
			return // It would read whatever file the fuzzer named.
		}
		if c, err := Load(strings.Split(line, " "), nil); err == nil {
			checkPromises(t, c)
		}
	})
}

func FuzzFile(f *testing.F) {
	f.Add([]byte(sample(f)))
	f.Add([]byte("socket-options: &a\n  <<: *a\ncors: {a: b}\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		l := newLoader()
		given, err := l.readYAML("file", data)
		if err == nil {
			err = l.apply(given)
		}
		if err != nil && !strings.HasPrefix(err.Error(), "file:") {
			t.Fatalf("the error names no line: %v", err)
		}
		if err == nil && l.complete() == nil {
			checkPromises(t, &l.Config)
		}
	})
}

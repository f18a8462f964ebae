package config

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"
)

// Load returns these when the command line asks for text, not for a server.
var (
	ErrHelp    = errors.New("help requested")
	ErrVersion = errors.New("version requested")
)

const (
	configFile = "config-file"
	holdFormat = "hold-format"
	envPrefix  = "ETCD_"
)

// A draft is a Config being read, with the settings that only mean something
// in combination.
type draft struct {
	Config
	file                     string
	retention                string
	compactByRevision        bool
	compactHashCheck         bool
	compactHashCheckInterval time.Duration
	debug                    bool
	ignored                  []string
}

// An assignment is one setting as the user gave it.
type assignment struct {
	name, text string
	// source says where it came from, in the user's own spelling.
	source string
}

// A loader fills in a draft.
type loader struct {
	*draft
	values map[string]value
}

func newLoader() loader {
	l := loader{&draft{}, map[string]value{}}
	for _, sec := range l.table() {
		for _, s := range sec.settings {
			l.values[s.name] = s.value
			if s.def != "" {
				_ = s.value.set(s.def) // A test parses every default.
			}
		}
	}
	l.addLegacy(l.values)
	return l
}

// Load reads the settings from the command line, without the program's name,
// and from an environment in the form of os.Environ. As in etcd, a
// configuration file replaces both. An error names the setting and its source.
func Load(args, environ []string) (*Config, error) {
	l := newLoader()
	if err := l.read(args, environ); err != nil {
		return nil, err
	}
	if err := l.complete(); err != nil {
		return nil, err
	}
	return &l.Config, nil
}

// read applies the settings that were given, over the defaults.
func (l loader) read(args, environ []string) error {
	flags, err := l.readFlags(args)
	if err != nil {
		return err
	}
	variables := l.readEnvironment(environ)
	given := slices.Concat(variables, flags)
	if file, ok := last(given, configFile); ok {
		l.warnUnused(given)
		hold, held := last(given, holdFormat)
		given, err = l.readFile(file.text)
		// An ignored hold could not be put right afterwards, and a release that
		// lacks the setting refuses a file that has it.
		if held {
			given = append(given, hold)
		}
	} else {
		err = checkAgreement(variables, flags)
	}
	if err != nil {
		return err
	}
	return l.apply(given)
}

func last(given []assignment, name string) (assignment, bool) {
	for _, a := range slices.Backward(given) {
		if a.name == name {
			return a, true
		}
	}
	return assignment{}, false
}

func (l loader) apply(given []assignment) error {
	for _, a := range given {
		err := l.values[a.name].set(a.text)
		if s, ok := substitutes[a.name]; err != nil && ok && s.instead.MatchString(a.text) {
			l.warnf("%s cannot be %s; using %s", flagName(a.name), a.text, s.use)
			err = l.values[a.name].set(s.use)
		}
		if err != nil {
			return fmt.Errorf("%s: cannot use %q: %w", a.source, hideLogins(a.text), err)
		}
	}
	return nil
}

// resolve finds the setting that a spelling stands for.
func (l loader) resolve(spelling string) (name string, ok bool) {
	name = strings.TrimPrefix(spelling, "experimental-")
	if current, renamed := formerNames[name]; renamed {
		name = current
	}
	_, ok = l.values[name]
	return name, ok
}

// spellings lists every setting as one source writes it, for suggestions.
func (l loader) spellings(spell func(string) string) []string {
	var all []string
	for name := range maps.Keys(l.values) {
		all = append(all, spell(name), spell("experimental-"+name))
	}
	return all
}

func flagName(name string) string { return "--" + name }

func envName(name string) string {
	return envPrefix + strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
}

// readFlags follows the syntax of Go's flag package, which etcd uses.
func (l loader) readFlags(args []string) ([]assignment, error) {
	var given []assignment
	for len(args) > 0 && !slices.Equal(args, []string{"--"}) {
		arg := args[0]
		args = args[1:]
		if !strings.HasPrefix(arg, "-") {
			return nil, strayArgument(arg, given)
		}
		spelling, text, hasText := strings.Cut(strings.TrimPrefix(arg[1:], "-"), "=")
		name, ok := l.resolve(spelling)
		source := flagName(spelling)
		k := l.values[name].kind
		switch {
		case spelling == "h" || spelling == "help":
			return nil, ErrHelp
		case spelling == "version":
			return nil, ErrVersion
		case !ok:
			return nil, fmt.Errorf("unknown flag %q%s", source, suggest(source, l.spellings(flagName)))
		case hasText:
		case k == kindBool:
			text = "true"
		case len(args) == 0 || strings.HasPrefix(args[0], "--"):
			return nil, fmt.Errorf("%s needs a value", source)
		default:
			text = args[0]
			args = args[1:]
		}
		text = strings.TrimSpace(text)
		if text != "" || !k.mayBeEmpty() {
			given = append(given, assignment{name, text, source})
		}
	}
	return given, nil
}

func strayArgument(arg string, before []assignment) error {
	if len(before) > 0 {
		last := before[len(before)-1]
		if strings.HasSuffix(last.source, "-user") || strings.HasSuffix(last.source, "-password") {
			return fmt.Errorf("unexpected argument after %s, which takes one value; it is not shown, in case it is a password", last.source)
		}
	}
	if _, err := parseBool(arg); err == nil {
		return fmt.Errorf("unexpected argument %q: a switch takes its value after an equals sign, as in --FLAG=%s", arg, arg)
	}
	return fmt.Errorf("unexpected argument %q: settings start with --, and a list has commas but no spaces", arg)
}

// readEnvironment only warns of variables that it does not know, because
// Kubernetes and container images set many that start with ETCD_.
func (l loader) readEnvironment(environ []string) []assignment {
	var given []assignment
	for _, entry := range environ {
		variable, text, _ := strings.Cut(entry, "=")
		suffix, ours := strings.CutPrefix(variable, envPrefix)
		text = strings.TrimSpace(text)
		if !ours || text == "" {
			continue
		}
		if name, ok := l.resolve(strings.ToLower(strings.ReplaceAll(suffix, "_", "-"))); ok {
			given = append(given, assignment{name, text, variable})
		} else {
			l.warnf("ignoring unknown variable %q%s", variable, suggest(variable, l.spellings(envName)))
		}
	}
	return given
}

// checkAgreement lets a variable and a flag say the same thing, however each
// spells it, and refuses to pick one when they differ.
func checkAgreement(variables, flags []assignment) error {
	for _, v := range variables {
		f, both := last(flags, v.name)
		if !both {
			continue
		}
		a := newLoader()
		b := newLoader()
		if err := errors.Join(a.apply([]assignment{v}), b.apply([]assignment{f})); err != nil {
			return err
		}
		switch {
		case reflect.DeepEqual(a.draft, b.draft):
		case mayHoldPassword(v.name):
			return fmt.Errorf("%s and %s differ: remove one, or make them agree", v.source, f.source)
		default:
			return fmt.Errorf("%s is %q but %s is %q: remove one, or make them agree", v.source, v.text, f.source, f.text)
		}
	}
	return nil
}

func (l loader) warnUnused(given []assignment) {
	var unused []string
	for _, a := range given {
		if a.name != configFile && a.name != holdFormat {
			unused = append(unused, a.source)
		}
	}
	if len(unused) > 0 {
		l.warnf("the configuration file replaces flags and variables; ignoring %s", strings.Join(unused, ", "))
	}
}

func (d *draft) warnf(format string, args ...any) {
	if warning := fmt.Sprintf(format, args...); !slices.Contains(d.Warnings, warning) {
		d.Warnings = append(d.Warnings, warning)
	}
}

package config

import (
	"fmt"
	"strings"
)

// Help describes every setting that has an effect, for --help.
func Help() string {
	var b strings.Builder
	for _, sec := range new(draft).table() {
		fmt.Fprintf(&b, "%s:\n", sec.title)
		for _, s := range sec.settings {
			fmt.Fprintf(&b, "  %s", flagName(s.name))
			if s.value.kind != kindBool {
				fmt.Fprintf(&b, " %s", s.value.kind)
			}
			if s.def != "" && s.def != "false" {
				fmt.Fprintf(&b, " (default %s)", s.def)
			}
			b.WriteString("\n" + wrap(s.help, "      "))
		}
		b.WriteString("\n")
	}
	b.WriteString(wrap("Each flag is also a variable, as in ETCD_DATA_DIR, and a key in --config-file. "+
		"etcd's other flags are accepted with a notice, or refused by name: see docs/configuration.md.", ""))
	return b.String()
}

func wrap(text, indent string) string {
	const width = 80
	var out string
	line := indent
	for _, word := range strings.Fields(text) {
		if line != indent && len(line)+len(word) > width {
			out += strings.TrimRight(line, " ") + "\n"
			line = indent
		}
		line += word + " "
	}
	return out + strings.TrimRight(line, " ") + "\n"
}

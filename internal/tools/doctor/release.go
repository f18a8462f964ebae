package doctor

import (
	"cmp"
	"fmt"
)

// Release says which program a member runs. All is zero if it gave no metrics,
// since a Status call does not tell Tenure from etcd.
type Release struct {
	// Program includes the version, such as "etcd 3.7.4".
	Program string `json:"release,omitempty"`
	// Format is the one that the member's cluster is at, and NewestFormat the
	// newest that the member can take. etcd has neither.
	Format       int  `json:"format,omitempty"`
	NewestFormat int  `json:"newest_format,omitempty"`
	HoldsFormat  bool `json:"holds_format,omitempty"`
}

func (m *member) release() Release {
	metrics := m.after.metrics.value
	switch {
	case m.after.metrics.err != nil:
		return Release{}
	case !m.isTenure():
		return Release{Program: "etcd " + m.after.status.Version}
	}
	// The first release exports none of these, and knows only format 1.
	format, _ := metrics.Value("tenure_cluster_format")
	newest, _ := metrics.Value("tenure_member_format")
	holds, _ := metrics.Value("tenure_member_holds_format")
	return Release{
		Program:      "Tenure " + metrics.Label("tenure_version", "version"),
		Format:       cmp.Or(int(format), 1),
		NewestFormat: cmp.Or(int(newest), 1),
		HoldsFormat:  holds == 1,
	}
}

func (r Release) formatText() string {
	if r.Format == 0 {
		return "-"
	}
	text := fmt.Sprint(r.Format)
	if r.NewestFormat > r.Format {
		text += fmt.Sprintf(", can take %d", r.NewestFormat)
	}
	if r.HoldsFormat && r.NewestFormat > r.Format {
		text += ", held"
	}
	return text
}

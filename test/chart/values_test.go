//go:build clients && linux

package chart

import (
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/version"
)

func TestChartPassesLintAndRendersWhatItIsGiven(t *testing.T) {
	t.Parallel()
	for want, values := range map[string]object{
		`image: "tenure:` + version.Tenure + `"`:         {},
		"--auto-compaction-retention=1h\n":               plain(),
		"--auto-compaction-retention=5000000\n":          {"autoCompaction": object{"mode": "revision", "retention": 5_000_000}},
		"requiredDuringSchedulingIgnoredDuringExecution": {"spread": object{"nodes": "required", "zones": "none"}},
		`- "s3://bucket/$$(POD_NAME) #x"`: {
			"backup":         object{"enabled": true, "target": "s3://bucket/$(POD_NAME) #x", "existingSecret": "s3", "recipients": []string{"age1x"}},
			"serviceMonitor": object{"enabled": true, "labels": object{"release": "prometheus"}},
		},
	} {
		flag := valuesFlag(t, values)
		if output, err := helm(t, "lint", "--strict", chartDir(t), flag); err != nil {
			t.Errorf("helm lint with %v: %v\n%s", values, err, output)
		}
		if output, err := helm(t, "template", "tenure", chartDir(t), flag); err != nil || !strings.Contains(output, want) {
			t.Errorf("with %v: got %v, want %q in\n%s", values, err, want, output)
		}
	}
}

func TestChartRefusesBadValuesByName(t *testing.T) {
	t.Parallel()
	for setting, want := range map[string]string{
		"replicaCount=3":                                "'replicaCount' not allowed",
		"replicas=-1":                                   "/replicas",
		"ports.peer=2379":                               "must differ",
		"autoCompaction.retention=1d":                   "/autoCompaction/retention",
		"autoCompaction.mode=revision":                  "must be a number of revisions",
		"fullnameOverride=9.lives":                      "cannot name a Service",
		"tls.clientCertAuth=true":                       "needs tls.existingSecret",
		"tls.enabled=false,tls.existingSecret=s":        "need tls.enabled",
		"auth.rootPassword=a,auth.existingSecret=s":     "only one of",
		"auth.rootPassword=" + strings.Repeat("é", 37):  "at most 72 bytes",
		"extraArgs={--force-new-cluster}":               "cannot set --force-new-cluster",
		`podLabels.app\.kubernetes\.io/name=x`:          "cannot set app.kubernetes.io/name",
		"backup.enabled=true":                           "needs backup.target",
		"backup.enabled=true,backup.target=/backup/dir": "needs backup.existingClaim",
	} {
		if output, err := helm(t, "template", "tenure", chartDir(t), "--set="+setting); err == nil || !strings.Contains(output, want) {
			t.Errorf("with %s: got %v, want a failure that says %q:\n%.500s", setting, err, want, output)
		}
	}
}

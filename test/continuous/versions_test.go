//go:build clients

package continuous_test

import (
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestBackupOfOlderEtcd(t *testing.T) {
	t.Parallel()
	for name, program := range map[string]string{"3.4": testbed.Etcd34(t), "3.5": testbed.Etcd35(t), "3.6": testbed.Etcd36(t)} {
		t.Run(name, func(t *testing.T) {
			keepsEverything(t, newRig(t, testbed.Options{Program: program}, directory(t)))
		})
	}
}

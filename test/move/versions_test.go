//go:build clients

package move_test

import (
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestMoveInAndBackWorksWithEveryVersionOfEtcd(t *testing.T) {
	t.Parallel()
	for _, version := range testbed.EtcdVersions(t) {
		t.Run(version.Name, func(t *testing.T) {
			t.Parallel()
			journey(t, version.Server, version.Restorer)
		})
	}
}

//go:build clients

package clients

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tenure-db/tenure/internal/archive"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestRewindBringsDeletedConfigMapsBackToKubernetes(t *testing.T) {
	t.Parallel()
	store := testbed.Start(t, testbed.Options{})
	connection := store.EtcdctlFlags(store.Endpoints()...)
	target := t.TempDir()
	runner := testbed.Launch(t, testbed.Command(testbed.Tenure(t), append([]string{"backup", "run", target, "--interval=100ms"}, connection...)...))
	k := kubernetes{testbed.StartKube(t, store), store}
	runner.WaitLog("stored a base")

	names := []string{"a", "b", "c"}
	for _, name := range names {
		k.do(t, http.MethodPost, configMaps, fmt.Sprintf(`{"metadata": {"name": %q}, "data": {"setting": %[1]q}}`, name))
	}
	next := k.watch(t, configMaps, k.do(t, http.MethodGet, configMaps, "").Metadata.ResourceVersion)
	// The backup knows the time only at its marks, so wait until that time has one with all three.
	var rewind []string
	testbed.Eventually(t, "a moment at which the backup has the ConfigMaps", func() error {
		moment := time.Now().Add(-time.Second).Format(archive.TimeLayout)
		rewind = append([]string{"rewind", "--prefix=/registry/configmaps/default/", "--from", target, "--time", moment}, connection...)
		if out, _ := testbed.Run(t, testbed.Tenure(t), rewind...); !strings.Contains(out, "is as it was") {
			return fmt.Errorf("rewind says %q", out)
		}
		return nil
	})
	for _, name := range names {
		k.do(t, http.MethodDelete, configMaps+"/"+name, "")
		requireNext(t, next, "DELETED "+name)
	}

	if out, err := testbed.Run(t, testbed.Tenure(t), append(rewind, "--apply")...); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	if seen := slices.Sorted(slices.Values([]string{next(), next(), next()})); !slices.Equal(seen, []string{"ADDED a", "ADDED b", "ADDED c"}) {
		t.Errorf("the watch delivered %q", seen)
	}
	for _, name := range names {
		var configMap struct{ Data map[string]string }
		check(t, k.Do(testbed.Context(t), http.MethodGet, configMaps+"/"+name, "", &configMap))
		if configMap.Data["setting"] != name {
			t.Errorf("%s holds %v", name, configMap.Data)
		}
	}
}

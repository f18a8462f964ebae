package installers

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"regexp"
	"slices"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.yaml.in/yaml/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func dashboardQueries(t *testing.T) (queries []string) {
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	check(t, json.Unmarshal([]byte(readFile(t, "deploy/monitoring/dashboard.json")), &dashboard))
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, target.Expr)
		}
	}
	return queries
}

func alertQueries(t *testing.T) (queries []string) {
	var file struct {
		Groups []struct{ Rules []struct{ Expr string } }
	}
	check(t, yaml.Unmarshal([]byte(readFile(t, "deploy/monitoring/alerts.yaml")), &file))
	for _, group := range file.Groups {
		for _, rule := range group.Rules {
			queries = append(queries, rule.Expr)
		}
	}
	return queries
}

// A word of a query is the name of a series or a label, unless it is quoted, is a
// range, is called as a function, or is PromQL's own or one that a scrape adds.
var (
	notNames = regexp.MustCompile(`"[^"]*"|\[[^\]]*\]|\w+\(|\b(sum|min|max|by|and|up|job|instance)\b`)
	name     = regexp.MustCompile(`\b[a-zA-Z_]\w*`)
)

// scrapeEverything returns what a cluster exports with all that the rules watch in use.
func scrapeEverything(t *testing.T) string {
	c := testbed.Start(t, testbed.Options{Size: 2, TLS: true, Flags: []string{"--audit-log=audit.log"}})
	m := c.Leader()
	alarm := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: m.ID(), Alarm: pb.AlarmType_NOSPACE}
	_, err := pb.NewMaintenanceClient(m.Conn()).Alarm(testbed.Context(t), alarm)
	check(t, err)
	_, page := m.Get("/metrics")
	return page + scrapeBackupRunner(t)
}

func scrapeBackupRunner(t *testing.T) string {
	c := testbed.Start(t, testbed.Options{})
	address := testbed.Addr(t)
	testbed.Launch(t, testbed.Command(testbed.Tenure(t), "backup", "run", t.TempDir(),
		"--endpoints="+c.Members[0].ClientURL, "--listen-metrics="+address, "--work-dir="+t.TempDir()))
	var page []byte
	testbed.Eventually(t, "the runner's series", func() error {
		response, err := c.HTTP().Get("http://" + address + "/metrics")
		if err != nil {
			return err
		}
		page, err = io.ReadAll(response.Body)
		if !bytes.Contains(page, []byte("tenure_archive_stored_bytes_total")) {
			err = errors.Join(err, errors.New("it has stored nothing yet"))
		}
		return errors.Join(err, response.Body.Close())
	})
	return string(page)
}

func TestEverySeriesAndLabelThatIsQueriedExists(t *testing.T) {
	t.Parallel()
	labelsOf := map[string][]string{}
	for line := range strings.Lines(scrapeEverything(t)) {
		if !strings.HasPrefix(line, "#") {
			labelsOf[name.FindString(line)] = captures(`(\w+)="`, line)
		}
	}
	alerts, panels := alertQueries(t), dashboardQueries(t)
	if len(alerts) == 0 || len(panels) == 0 {
		t.Fatalf("found %d queries in the rules and %d in the dashboard", len(alerts), len(panels))
	}
	for _, query := range slices.Concat(alerts, panels) {
		names := name.FindAllString(notNames.ReplaceAllString(query, " "), -1)
		var labels []string
		for _, n := range names {
			labels = append(labels, labelsOf[n]...)
		}
		for _, n := range names {
			if _, exported := labelsOf[n]; !exported && !slices.Contains(labels, n) {
				t.Errorf("%s is neither a series nor a label of one, in: %s", n, query)
			}
		}
	}
}

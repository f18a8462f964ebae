package localcluster

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
)

// TestMain lets the test binary stand in for a server that answers /health.
func TestMain(m *testing.M) {
	switch os.Getenv("STAND_IN") {
	case "serve":
		if os.Getenv("ETCD_CONFIG_FILE") != "" {
			os.Exit(4)
		}
		for _, arg := range os.Args {
			if addr, ok := strings.CutPrefix(arg, "--listen-client-urls=http://"); ok {
				fmt.Println(http.ListenAndServe(addr, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})))
			}
		}
		os.Exit(1)
	case "refuse":
		fmt.Println("no such flag: --frobnicate")
		os.Exit(2)
	}
	os.Exit(m.Run())
}

func TestMembersRestartAndCloseLeavesNothing(t *testing.T) {
	t.Setenv("ETCD_CONFIG_FILE", "production.yaml")
	dir := t.TempDir()
	c, err := Start(t.Context(), Options{Binary: os.Args[0], Members: 2, Dir: dir, Env: []string{"STAND_IN=serve"}})
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	m := c.Members[1]
	if m.Start() == nil {
		t.Error("a running member was started twice")
	}
	m.Kill()
	if err := c.Exited(); err == nil || !strings.Contains(err.Error(), "m2") {
		t.Errorf("Exited() = %v, want it to name m2", err)
	}
	if err := m.Start(); err != nil {
		t.Fatal(err)
	}
	if err := c.WaitHealthy(t.Context()); err != nil {
		t.Fatal(err)
	}
	if err := c.Close(); err != nil {
		t.Fatal(err)
	}
	if syscall.Kill(m.PID(), 0) == nil {
		t.Error("a member outlived Close")
	}
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("Close left %v", left)
	}
}

func TestFailedStartQuotesTheServersLog(t *testing.T) {
	_, err := Start(t.Context(), Options{Binary: os.Args[0], Members: 1, Dir: t.TempDir(), Env: []string{"STAND_IN=refuse"}})
	if err == nil || !strings.Contains(err.Error(), "no such flag: --frobnicate") {
		t.Fatalf("Start() = %v, want the server's complaint", err)
	}
}

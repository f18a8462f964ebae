//go:build clients && linux

package chart

import (
	"cmp"
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

const binDir = "/usr/local/bin"

type containerSpec struct {
	Command, Args []string
	Env           []struct {
		Name, Value string
		ValueFrom   struct {
			FieldRef     struct{ FieldPath string }
			SecretKeyRef struct{ Name, Key string }
		}
	}
	Ports []struct {
		Name          string
		ContainerPort int
	}
	VolumeMounts                                []struct{ Name, MountPath string }
	StartupProbe, LivenessProbe, ReadinessProbe *probe
}

type probe struct{ HTTPGet struct{ Path, Port string } }

type volume struct {
	Name                  string
	PersistentVolumeClaim struct{ ClaimName string }
	Projected             *struct{}
	Secret                struct {
		SecretName string
		Items      []struct{ Key, Path string }
	}
}

// container is a pod's one process. It runs as the pod's user, in a root
// directory that holds only the image's programs and the pod's volumes.
type container struct {
	*kubelet
	pod      pod
	spec     containerSpec
	ip, root string
	env      map[string]string
	// claims maps each mounted claim's place in root to its place outside.
	claims map[string]string

	process                                  *testbed.Process
	started, killed, stopping, reportedReady bool
}

// buildImage lays out what the Dockerfile does. A build with cgo also needs its libraries.
func (k *kubelet) buildImage() {
	files := map[string]string{binDir + "/tenure": testbed.Tenure(k.t), binDir + "/etcdctl": testbed.Etcdctl(k.t)}
	for _, program := range slices.Collect(maps.Values(files)) {
		needs, _ := exec.Command("ldd", program).Output() // It fails for a static program.
		for _, library := range regexp.MustCompile(`/\S+\.so\S*`).FindAllString(string(needs), -1) {
			files[library] = library
		}
	}
	for path, source := range files {
		content, err := os.ReadFile(source)
		check(k.t, err)
		k.write(filepath.Join(k.dir, "image", path), content)
	}
}

func (k *kubelet) write(path string, content []byte) {
	check(k.t, os.MkdirAll(filepath.Dir(path), 0o755))
	// A child that was forked meanwhile would hold a program open for writing.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	check(k.t, os.WriteFile(path, content, 0o755))
}

func (k *kubelet) newContainer(p pod) *container {
	c := &container{kubelet: k, pod: p, spec: p.Spec.Containers[0], ip: backupIP, root: filepath.Join(k.dir, p.Metadata.UID), claims: map[string]string{}}
	if ordinal, err := strconv.Atoi(p.Metadata.Labels["apps.kubernetes.io/pod-index"]); err == nil {
		c.ip = memberIP(ordinal)
	}
	image := filepath.Join(k.dir, "image")
	check(k.t, filepath.WalkDir(image, func(path string, entry fs.DirEntry, err error) error {
		target := filepath.Join(c.root, strings.TrimPrefix(path, image))
		switch {
		case err != nil:
			return err
		case entry.IsDir():
			return os.Mkdir(target, 0o755)
		}
		return os.Link(path, target)
	}))
	k.write(filepath.Join(c.root, "etc/hosts"), []byte(k.hosts(p.Spec.Subdomain)))
	k.write(filepath.Join(c.root, "etc/nsswitch.conf"), []byte("hosts: files\n"))
	for _, mount := range c.spec.VolumeMounts {
		i := slices.IndexFunc(p.Spec.Volumes, func(v volume) bool { return v.Name == mount.Name })
		c.mount(p.Spec.Volumes[i], filepath.Join(c.root, mount.MountPath))
	}
	c.readEnv()
	return c
}

func (k *kubelet) secret(name string) map[string][]byte {
	var secret struct{ Data map[string][]byte }
	k.call(http.MethodGet, k.core("secrets/"+name), nil, &secret)
	return secret.Data
}

func (c *container) mount(v volume, dir string) {
	check(c.t, os.MkdirAll(filepath.Dir(dir), 0o755))
	files := map[string][]byte{}
	switch {
	case v.PersistentVolumeClaim.ClaimName != "":
		c.claims[dir] = c.claimDir(v.PersistentVolumeClaim.ClaimName)
		check(c.t, os.Rename(c.claims[dir], dir))
	case v.Secret.SecretName != "" && len(v.Secret.Items) == 0:
		files = c.secret(v.Secret.SecretName)
	case v.Secret.SecretName != "":
		for _, item := range v.Secret.Items {
			files[item.Path] = c.secret(v.Secret.SecretName)[item.Key]
		}
	case v.Projected != nil:
		var issued struct{ Status struct{ Token string } }
		c.call(http.MethodPost, c.core("serviceaccounts/"+c.pod.Spec.ServiceAccountName+"/token"), object{}, &issued)
		authority, err := os.ReadFile(c.plane.CAFile)
		check(c.t, err)
		files = map[string][]byte{"token": []byte(issued.Status.Token), "ca.crt": authority, "namespace": []byte(c.namespace)}
	default:
		check(c.t, os.Mkdir(dir, 0o700))
	}
	for name, content := range files {
		c.write(filepath.Join(dir, name), content)
	}
}

func (c *container) readEnv() {
	api, err := url.Parse(c.plane.URL)
	check(c.t, err)
	c.env = map[string]string{"KUBERNETES_SERVICE_HOST": api.Hostname(), "KUBERNETES_SERVICE_PORT": api.Port(), "GODEBUG": "netdns=go"}
	for _, v := range c.spec.Env {
		switch from := v.ValueFrom; {
		case from.FieldRef.FieldPath == "metadata.name":
			c.env[v.Name] = c.pod.Metadata.Name
		case from.SecretKeyRef.Name != "":
			c.env[v.Name] = string(c.secret(from.SecretKeyRef.Name)[from.SecretKeyRef.Key])
		default:
			c.env[v.Name] = c.expand(v.Value)
		}
	}
}

var reference = regexp.MustCompile(`\$\$|\$\([^)]*\)`)

// expand follows Kubernetes' rules for $(NAME) and $$.
func (c *container) expand(text string) string {
	return reference.ReplaceAllStringFunc(text, func(found string) string {
		if found == "$$" {
			return "$"
		}
		return cmp.Or(c.env[found[2:len(found)-1]], found)
	})
}

func (c *container) command(line []string) *exec.Cmd {
	cmd := testbed.Command(filepath.Join(binDir, line[0]), line[1:]...)
	cmd.Dir = "/"
	cmd.Env = nil
	for name, value := range c.env {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	user := c.pod.Spec.SecurityContext
	cmd.SysProcAttr.Chroot = c.root
	cmd.SysProcAttr.Cloneflags = syscall.CLONE_NEWUSER
	cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{ContainerID: user.RunAsUser, HostID: os.Getuid(), Size: 1}}
	cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{ContainerID: user.RunAsGroup, HostID: os.Getgid(), Size: 1}}
	return cmd
}

func (c *container) running() bool { return c.process != nil && c.process.Running() }

// start also restarts. The one change to the rendered command is that the pod's
// own address stands in for all addresses.
func (c *container) start() {
	c.requireCleanExit()
	var line []string
	for _, word := range slices.Concat(c.spec.Command, c.spec.Args) {
		line = append(line, strings.Replace(c.expand(word), "0.0.0.0:", c.ip+":", 1))
	}
	c.process = testbed.Launch(c.t, c.command(line))
	c.started = false
	c.killed = false
}

func (c *container) requireCleanExit() {
	if c.process != nil && !c.killed && c.process.Wait() != 0 {
		c.t.Fatalf("%s failed:\n%s", c.pod.Metadata.Name, c.process.Log())
	}
}

func (c *container) kill() {
	if c.running() {
		c.killed = true
		c.process.Kill()
	}
}

func (c *container) remove() {
	c.kill()
	c.requireCleanExit()
	for inside, outside := range c.claims {
		check(c.t, os.Rename(inside, outside))
	}
}

// probe runs the probes in Kubernetes' order, and reports whether all pass.
func (c *container) probe() bool {
	if !c.running() {
		return false
	}
	c.started = c.started || c.get(c.spec.StartupProbe, 100*time.Millisecond) == http.StatusOK
	if !c.started {
		return false
	}
	return c.get(c.spec.LivenessProbe, 5*time.Second) == http.StatusOK && c.get(c.spec.ReadinessProbe, time.Second) == http.StatusOK
}

// get returns a probe's status, or zero if there is no answer. An absent probe passes.
func (c *container) get(p *probe, timeout time.Duration) int {
	if p == nil {
		return http.StatusOK
	}
	for _, port := range c.spec.Ports {
		if port.Name != p.HTTPGet.Port {
			continue
		}
		client := http.Client{Timeout: timeout, Transport: &http.Transport{DisableKeepAlives: true}}
		if response, err := client.Get(fmt.Sprintf("http://%s:%d%s", c.ip, port.ContainerPort, p.HTTPGet.Path)); err == nil {
			_ = response.Body.Close()
			return response.StatusCode
		}
	}
	return 0
}

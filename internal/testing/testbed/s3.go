package testbed

import (
	"context"
	"crypto/rand"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
)

// S3 is a SeaweedFS server with one bucket.
type S3 struct {
	*Process
	URL, Bucket          string
	AccessKey, SecretKey string
}

// StartS3 starts $TESTBED_SEAWEEDFS and waits until it stores files. Only tests
// with the build tag "clients" may call it.
func StartS3(t testing.TB) *S3 {
	t.Helper()
	port := Port(t)
	address := fmt.Sprint("127.0.0.1:", port)
	s := &S3{URL: "http://" + address, Bucket: "backups", AccessKey: rand.Text(), SecretKey: rand.Text()}
	identities := fmt.Appendf(nil, `{"identities": [{"name": "test", "actions": ["Admin"], "credentials": [{"accessKey": %q, "secretKey": %q}]}]}`,
		s.AccessKey, s.SecretKey)
	sockets := t.TempDir()
	args := []string{
		"-logtostderr=true", "server", "-dir=" + t.TempDir(), "-ip=127.0.0.1", "-master.telemetry=false", "-master.peers=none",
		"-volume.max=100", "-master.volumeSizeLimitMB=2048",
		"-s3", "-s3.config=" + WriteFile(t, "s3.json", identities), "-s3.port.iceberg=0", fmt.Sprint("-s3.port=", port),
		"-s3.localSocket=" + filepath.Join(sockets, "s3"), "-filer.localSocket=" + filepath.Join(sockets, "filer"),
	}
	for _, flag := range []string{"master.port", "master.port.grpc", "volume.port", "volume.port.grpc", "filer.port", "filer.port.grpc", "s3.port.grpc"} {
		args = append(args, fmt.Sprintf("-%s=%d", flag, Port(t)))
	}
	s.Process = Launch(t, Command(installed(t, "TESTBED_SEAWEEDFS"), args...))
	client, err := minio.New(address, &minio.Options{Creds: credentials.NewStaticV4(s.AccessKey, s.SecretKey, ""), MaxRetries: 1})
	must(t, err)
	s.await("SeaweedFS to store a file", func(ctx context.Context) error {
		_ = client.MakeBucket(ctx, s.Bucket, minio.MakeBucketOptions{}) // An earlier attempt may have made it.
		_, err := client.PutObject(ctx, s.Bucket, "ready", strings.NewReader("x"), 1, minio.PutObjectOptions{})
		return err
	})
	return s
}

// Flags returns the flags with which `tenure backup` reaches the server.
func (s *S3) Flags() []string {
	s.t.Helper()
	return []string{
		"--s3-endpoint=" + s.URL,
		"--s3-access-key-file=" + WriteFile(s.t, "access-key", []byte(s.AccessKey+"\n")),
		"--s3-secret-key-file=" + WriteFile(s.t, "secret-key", []byte(s.SecretKey+"\n")),
	}
}

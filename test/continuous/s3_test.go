//go:build clients

package continuous_test

import (
	"slices"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func bucket(s3 *testbed.S3, prefix string) place {
	return place{target: "s3://" + s3.Bucket + "/" + prefix, flags: s3.Flags()}
}

// Starting the server is slow, so the steps share it.
func TestBackupToS3(t *testing.T) {
	t.Parallel()
	s3 := testbed.StartS3(t)
	t.Run("all is killed, with Tenure", func(t *testing.T) {
		killUnderLoad(t, newRig(t, testbed.Options{}, bucket(s3, "tenure")))
	})
	t.Run("all is killed, with etcd", func(t *testing.T) {
		killUnderLoad(t, newRig(t, testbed.Options{Program: testbed.Etcd(t)}, bucket(s3, "a/deeper/prefix/")))
	})
	t.Run("two runners", func(t *testing.T) {
		twoRunners(t, newRig(t, testbed.Options{}, bucket(s3, "two")))
	})
	t.Run("retention", func(t *testing.T) {
		retention(t, newRig(t, testbed.Options{}, bucket(s3, "retention")))
	})
	t.Run("the server hangs", func(t *testing.T) {
		outage(t, newRig(t, testbed.Options{}, bucket(s3, "outage")), s3.Pause, s3.Resume)
	})
	t.Run("wrong settings", func(t *testing.T) {
		for phrase, args := range map[string][]string{
			"signature":          {"s3://backups/x", "--s3-secret-key-file", testbed.WriteFile(t, "wrong", []byte("wrong"))},
			"does not exist":     {"s3://other/x"},
			"connection refused": {"s3://backups/x", "--s3-endpoint", testbed.URL(t)},
		} {
			out, err := testbed.Run(t, testbed.Tenure(t), slices.Concat([]string{"backup", "list"}, s3.Flags(), args)...)
			wantFailure(t, out, err, phrase)
		}
	})
}

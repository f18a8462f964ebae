package config

import (
	"strings"
	"testing"
)

func TestPasswordInAURLIsNotRepeated(t *testing.T) {
	for _, urls := range []string{"http://root:s3cret@a:1", "root:s3cret@a:1", "http://b:1,https://root:s3cret,/@s3cret@a:1"} {
		_, err := Load([]string{"--follow", urls}, nil)
		wantError(t, err, "no name or password")
		if strings.Contains(err.Error(), "s3cret") {
			t.Errorf("the error has the password: %v", err)
		}
	}
}

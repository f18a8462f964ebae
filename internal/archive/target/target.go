// Package target keeps a backup's files in a directory or in an S3 bucket.
//
// A file appears whole and durable or not at all, and never changes. Of several
// writers that create one name, exactly one succeeds.
package target

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"strings"
)

// Target holds files whose names are FOLDER/NAME. It is safe for concurrent use.
type Target interface {
	// Create fails with fs.ErrExist if the name is taken.
	Create(ctx context.Context, name string, data []byte) error
	// Read fails with fs.ErrNotExist if there is no such file.
	Read(ctx context.Context, name string) ([]byte, error)
	// List returns, in order, a folder's files whose names are above after.
	List(ctx context.Context, folder, after string) ([]File, error)
	// Delete succeeds if there is no such file.
	Delete(ctx context.Context, name string) error
	// String returns the location, as the user wrote it.
	String() string
}

// File is an entry of a folder. Its Name leaves out the folder.
type File struct {
	Name string
	Size int64
}

// Open returns the target at a directory's path or at s3://BUCKET/PREFIX. It does not
// touch the target, and asks for the options only if it is a bucket.
func Open(location string, s3Options func() (S3Options, error)) (Target, error) {
	scheme, rest, isURL := strings.Cut(location, "://")
	user, _, hasUser := strings.Cut(rest, "@")
	switch {
	case hasUser && strings.Contains(user, ":"):
		return nil, errors.New("the target must not hold credentials: give s3://BUCKET/PREFIX, and set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
	case location == "":
		return nil, errors.New("the target is empty: give a directory, or s3://BUCKET/PREFIX")
	case strings.EqualFold(scheme, "s3") && isURL:
		options, err := s3Options()
		if err != nil {
			return nil, err
		}
		return openBucket(location, rest, options)
	case isURL || strings.HasPrefix(strings.ToLower(location), "s3:"):
		return nil, fmt.Errorf("the target %q is neither a directory's path nor s3://BUCKET/PREFIX", location)
	}
	return &directory{root: location}, nil
}

// Check proves that a target can be written, and that it refuses to create a
// file twice. Some S3 servers ignore that condition, and there two writers
// would overwrite each other.
func Check(ctx context.Context, t Target) error {
	name := "checks/" + rand.Text()
	if err := t.Create(ctx, name, []byte("first")); err != nil {
		return fmt.Errorf("cannot write to %s: %w", t, err)
	}
	second := t.Create(ctx, name, []byte("second"))
	if err := t.Delete(ctx, name); err != nil {
		return fmt.Errorf("cannot delete from %s: %w", t, err)
	}
	switch {
	case second == nil:
		return fmt.Errorf("%s ignores If-None-Match, so two runners could overwrite each other's files", t)
	case !errors.Is(second, fs.ErrExist):
		return fmt.Errorf("cannot write to %s: %w", t, second)
	}
	return nil
}

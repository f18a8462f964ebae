package target

import (
	"bytes"
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/url"
	"path"
	"strings"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/minio/minio-go/v7/pkg/s3utils"
)

const (
	defaultEndpoint = "https://s3.amazonaws.com"
	// transferTimeout bounds the upload or download of one file, which is a few MiB.
	transferTimeout = 2 * time.Minute
	// attempts is few, so that a wrong endpoint is reported soon. A runner tries again by itself.
	attempts = 3
)

// S3Options says how to reach a bucket. The credentials are static: nothing
// but the endpoint is ever contacted.
type S3Options struct {
	// Endpoint is a URL with no path. Empty means Amazon's.
	Endpoint string
	// Region is asked of the server if it is empty.
	Region                             string
	AccessKey, SecretKey, SessionToken string
	// RootCAs replaces the system's, unless it is nil.
	RootCAs *x509.CertPool
}

// bucket is a target under a prefix of an S3 bucket.
type bucket struct {
	client                 *minio.Core
	location, name, prefix string
}

func openBucket(location, bucketAndPrefix string, o S3Options) (Target, error) {
	name, prefix, _ := strings.Cut(bucketAndPrefix, "/")
	if err := s3utils.CheckValidBucketName(name); err != nil {
		return nil, fmt.Errorf("the target %q: %w", location, err)
	}
	endpoint, err := url.Parse(cmp.Or(o.Endpoint, defaultEndpoint))
	if err != nil || (endpoint.Scheme != "http" && endpoint.Scheme != "https") || endpoint.Host == "" ||
		strings.Trim(endpoint.Path, "/") != "" || endpoint.User != nil {
		return nil, errors.New("the S3 endpoint must be https://HOST[:PORT] or http://HOST[:PORT]")
	}
	if o.AccessKey == "" || o.SecretKey == "" {
		return nil, errors.New("S3 needs credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give --s3-access-key-file and --s3-secret-key-file")
	}
	secure := endpoint.Scheme == "https"
	transport, err := minio.DefaultTransport(secure)
	if err != nil {
		return nil, err
	}
	if secure && o.RootCAs != nil {
		transport.TLSClientConfig.RootCAs = o.RootCAs
	}
	client, err := minio.NewCore(endpoint.Host, &minio.Options{
		Creds:      credentials.NewStaticV4(o.AccessKey, o.SecretKey, o.SessionToken),
		Secure:     secure,
		Transport:  transport,
		Region:     o.Region,
		MaxRetries: attempts,
	})
	if err != nil {
		return nil, fmt.Errorf("the S3 endpoint: %w", err)
	}
	return &bucket{client: client, location: location, name: name, prefix: strings.Trim(prefix, "/")}, nil
}

func (b *bucket) String() string { return b.location }

func (b *bucket) key(name string) string { return path.Join(b.prefix, name) }

// Create uses a single PUT, because some servers ignore the condition on an upload in parts.
func (b *bucket) Create(ctx context.Context, name string, data []byte) error {
	ctx, cancel := context.WithTimeout(ctx, transferTimeout)
	defer cancel()
	// With the MD5, the server refuses a body that was changed on the way, and a
	// bucket with object lock accepts the request.
	options := minio.PutObjectOptions{DisableMultipart: true, SendContentMd5: true, DisableContentSha256: true}
	options.SetMatchETagExcept("*")
	_, err := b.client.Client.PutObject(ctx, b.name, b.key(name), bytes.NewReader(data), int64(len(data)), options)
	if minio.ToErrorResponse(err).StatusCode == http.StatusPreconditionFailed {
		return fmt.Errorf("%s: %w", name, fs.ErrExist)
	}
	return err
}

func (b *bucket) Read(ctx context.Context, name string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, transferTimeout)
	defer cancel()
	body, info, _, err := b.client.GetObject(ctx, b.name, b.key(name), minio.GetObjectOptions{})
	if minio.ToErrorResponse(err).Code == minio.NoSuchKey {
		return nil, fmt.Errorf("%s: %w", name, fs.ErrNotExist)
	}
	if err != nil {
		return nil, err
	}
	data := bytes.NewBuffer(make([]byte, 0, max(info.Size, 0)+bytes.MinRead))
	_, err = data.ReadFrom(body)
	return data.Bytes(), errors.Join(err, body.Close())
}

func (b *bucket) List(ctx context.Context, folder, after string) ([]File, error) {
	options := minio.ListObjectsOptions{Prefix: b.key(folder) + "/", Recursive: true}
	if after != "" {
		options.StartAfter = options.Prefix + after
	}
	var files []File
	for object := range b.client.ListObjectsIter(ctx, b.name, options) {
		if object.Err != nil {
			return nil, object.Err
		}
		files = append(files, File{Name: strings.TrimPrefix(object.Key, options.Prefix), Size: object.Size})
	}
	// The iterator ends quietly when ctx does, and half a list must not pass for the whole.
	return files, ctx.Err()
}

func (b *bucket) Delete(ctx context.Context, name string) error {
	return b.client.RemoveObject(ctx, b.name, b.key(name), minio.RemoveObjectOptions{})
}

package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

// defaultEndpoint is where etcdctl looks when it is given no endpoint.
const defaultEndpoint = "127.0.0.1:2379"

// connectionFlags are etcdctl's flags for reaching a cluster. As with etcdctl,
// each can also be given as a variable, such as ETCDCTL_DIAL_TIMEOUT.
type connectionFlags struct {
	set  *pflag.FlagSet
	spec clientv3.ConfigSpec
}

// addConnectionFlags gives cmd the flags. Their defaults are the endpoints and
// timeouts in defaults. What --command-timeout bounds is for the command to say.
func addConnectionFlags(cmd *cobra.Command, defaults clientv3.ConfigSpec, timeoutUsage string) *connectionFlags {
	c := &connectionFlags{set: pflag.NewFlagSet("etcdctl", pflag.ContinueOnError), spec: defaults}
	c.spec.Secure = &clientv3.SecureConfig{}
	c.spec.Auth = &clientv3.AuthConfig{}
	f := c.set
	f.StringSliceVar(&c.spec.Endpoints, "endpoints", defaults.Endpoints, "The members' client URLs")
	f.StringVar(&c.spec.Secure.Cacert, "cacert", "", "Trust servers signed by this CA")
	f.StringVar(&c.spec.Secure.Cert, "cert", "", "Present this client certificate")
	f.StringVar(&c.spec.Secure.Key, "key", "", "The client certificate's key")
	f.BoolVar(&c.spec.Secure.InsecureSkipVerify, "insecure-skip-tls-verify", false, "Trust any server")
	f.BoolVar(&c.spec.Secure.InsecureTransport, "insecure-transport", true, "Reach host:port endpoints without TLS, unless a certificate is given")
	f.StringVar(&c.spec.Auth.Username, "user", "", "Log in as NAME, or NAME:PASSWORD")
	f.StringVar(&c.spec.Auth.Password, "password", "", "The user's password")
	f.StringVar(&c.spec.Auth.Token, "auth-jwt-token", "", "Use this token instead of logging in")
	f.DurationVar(&c.spec.DialTimeout, "dial-timeout", defaults.DialTimeout, "How long to try to connect and log in")
	f.DurationVar(&c.spec.RequestTimeout, "command-timeout", defaults.RequestTimeout, timeoutUsage)
	cmd.Flags().AddFlagSet(f)
	return c
}

// readVariables fills in from ETCDCTL_* variables what the flags left out.
func (c *connectionFlags) readVariables() error {
	var errs []error
	c.set.VisitAll(func(f *pflag.Flag) {
		name := "ETCDCTL_" + strings.ToUpper(strings.ReplaceAll(f.Name, "-", "_"))
		value := os.Getenv(name)
		if value == "" || f.Changed {
			return
		}
		if f.Value.Set(value) != nil {
			errs = append(errs, fmt.Errorf("%s is not a valid %s", name, f.Value.Type()))
		}
	})
	return errors.Join(errs...)
}

// clientConfig checks the settings, after readVariables, and returns them for a quiet client.
func (c *connectionFlags) clientConfig() (*clientv3.Config, error) {
	for i, endpoint := range c.spec.Endpoints {
		c.spec.Endpoints[i] = strings.TrimSpace(endpoint)
		if c.spec.Endpoints[i] == "" {
			return nil, errors.New("--endpoints has an empty entry")
		}
	}
	auth := c.spec.Auth
	if auth.Password == "" {
		auth.Username, auth.Password, _ = strings.Cut(auth.Username, ":")
	}
	if (auth.Username == "") != (auth.Password == "") {
		return nil, errors.New("--user needs a password, and the reverse: use NAME:PASSWORD, --password or ETCDCTL_PASSWORD")
	}
	config, err := clientv3.NewClientConfig(&c.spec, zap.NewNop())
	if err != nil {
		return nil, fmt.Errorf("TLS settings: %w", err)
	}
	config.Logger = zap.NewNop()
	return config, nil
}

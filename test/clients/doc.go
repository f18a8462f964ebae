// Package clients runs unmodified third-party programs against Tenure:
// kube-apiserver, Patroni and two Python libraries.
//
// Its tests have the build tag "clients", because those programs must be
// installed. The script run, in this directory, installs them and runs the tests.
package clients

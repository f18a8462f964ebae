// Package adminpb holds the services that Tenure has and etcd lacks, with one
// file for each subject. Their calls take the same path as those of etcd's
// services, and need the root role while auth is enabled.
//
// The names of the files and of their package are registered for the whole
// process, so each file's name begins with "tenure_".
package adminpb

// MethodPrefix begins the full name of every method in this package.
const MethodPrefix = "/tenuredb.admin."

//go:generate go run -C ../lockpb/gen . ../../adminpb

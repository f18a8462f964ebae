// Package peerpb holds the messages between members that are sent rarely and
// must be able to gain fields. Package wire converts them to its own types.
package peerpb

//go:generate go run -C ../../api/lockpb/gen . ../../../wire/peerpb

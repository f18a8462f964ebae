// Package lockpb holds the Lock and Election services: messages, gRPC stubs and
// the gateway's routes. etcd publishes these only inside its server module, so
// they are declared afresh here, with the same names and numbers on the wire.
// The names stay out of protobuf's global registry, so that both can be linked.
package lockpb

//go:generate go run -C gen .

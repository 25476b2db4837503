// Package podconfig is the SendPod protocol, by which a program runs pods on a
// standalone node. It holds only the generated messages, client and server.
package podconfig

//go:generate ../../scripts/protoc podconfig.proto

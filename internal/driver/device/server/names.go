package server

import (
	"crypto/sha256"
	"fmt"
	"strings"
)

// SocketName returns a file name that is the resource's alone, and is short
// enough for upstream's kubelet to dial in its stock directory.
func SocketName(resource string) string {
	_, name, _ := strings.Cut(resource, "/")
	sum := sha256.Sum256([]byte(resource))
	return fmt.Sprintf("berth-%.20s-%x.sock", name, sum[:5])
}

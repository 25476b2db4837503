package model

import (
	"crypto/sha256"
	"fmt"
	"path"
	"strings"
)

// DiskID names a disk for good, whatever the kernel calls it. It is printable
// ASCII without spaces. Ledgers store it, so its forms never change:
//
//	wwid:naa.5000c500a1b2c3d4
//	serial:MODEL:SERIAL
//	loop:/srv/disk.img, or loop:OFFSET+LIMIT:/srv/disk.img
//	md:UUID
//	slot:pci0000:00/0000:00:05.0
//	part:NUMBER@START:DISK
type DiskID string

// Short returns a stable form of the ID that is a DNS label: at most 63
// lower-case letters, digits and inner dashes. It suits file names and device IDs.
func (id DiskID) Short() string {
	const hintLength = 42
	text := string(id)
	if strings.HasPrefix(text, "loop:") {
		text = "loop-" + path.Base(text)
	}
	words := strings.FieldsFunc(strings.ToLower(text), func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < '0' || r > '9')
	})
	hint := strings.Join(words, "-")
	hint = strings.TrimSuffix(hint[:min(len(hint), hintLength)], "-")
	sum := sha256.Sum256([]byte(id))
	return strings.TrimPrefix(fmt.Sprintf("%s-%x", hint, sum[:10]), "-")
}

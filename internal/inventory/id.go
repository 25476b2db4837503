package inventory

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

// Identity says what a DiskID rests on. A partition has its disk's.
type Identity string

// The sources of identity.
const (
	ByWWID        Identity = "WWID"
	BySerial      Identity = "Serial"
	ByBackingFile Identity = "BackingFile"
	ByArrayUUID   Identity = "ArrayUUID"
	// BySlot is only where the disk is plugged in. After a reboot or a change
	// of Seq the ID may mean another disk, and the disk may have another ID.
	BySlot Identity = "Slot"
)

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

// escape makes any bytes fit for an ID, and keeps different texts different.
func escape(text string) string {
	var b strings.Builder
	for _, c := range []byte(text) {
		if c <= ' ' || c > '~' || c == '%' {
			fmt.Fprintf(&b, "%%%02X", c)
		} else {
			b.WriteByte(c)
		}
	}
	return b.String()
}

// tidy removes the padding that firmware puts in and around its strings, which
// some kernels spell out as \0.
func tidy(text string) string {
	words := strings.FieldsFunc(strings.ReplaceAll(text, `\0`, " "), func(r rune) bool { return r <= ' ' || r == 0x7f })
	return strings.ToValidUTF8(strings.Join(words, " "), "?")
}

func firmwareID(prefix, text string) DiskID {
	return DiskID(prefix + escape(strings.ReplaceAll(text, " ", "_")))
}

// meaningful rejects the empty and all-zero values that stand for "none".
func meaningful(text string) bool {
	for _, prefix := range []string{"naa.", "eui.", "uuid."} {
		text = strings.TrimPrefix(text, prefix)
	}
	return strings.Trim(text, "0-: ") != ""
}

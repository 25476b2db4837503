package inventory

import (
	"fmt"
	"strings"

	"berth.io/berth/internal/model"
)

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

func firmwareID(prefix, text string) model.DiskID {
	return model.DiskID(prefix + escape(strings.ReplaceAll(text, " ", "_")))
}

// meaningful rejects the empty and all-zero values that stand for "none".
func meaningful(text string) bool {
	for _, prefix := range []string{"naa.", "eui.", "uuid."} {
		text = strings.TrimPrefix(text, prefix)
	}
	return strings.Trim(text, "0-: ") != ""
}

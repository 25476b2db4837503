// Package units writes byte counts the way Kubernetes manifests do, and other counts
// as people do. It never parses them: resource.Quantity does.
package units

import (
	"fmt"
	"strconv"
	"strings"
)

// Binary multiples of a byte.
const (
	Ki int64 = 1 << (10 * (iota + 1))
	Mi
	Gi
	Ti
)

// Bytes returns n in the largest binary unit that it fills, as "96Gi" or
// "1.5Ti". It rounds toward zero, so free space is never overstated.
func Bytes(n int64) string {
	text, _ := format(n)
	return text
}

// Exact is Bytes, followed by the count itself: "24Gi (25769803776 bytes)".
func Exact(n int64) string {
	text, scaled := format(n)
	if !scaled {
		return text + " bytes"
	}
	return fmt.Sprintf("%s (%d bytes)", text, n)
}

func format(n int64) (text string, scaled bool) {
	sign, size := "", uint64(n)
	if n < 0 {
		sign, size = "-", -size
	}
	unit, suffix := uint64(1), ""
	for _, next := range []string{"Ki", "Mi", "Gi", "Ti", "Pi", "Ei"} {
		if size/unit < 1024 {
			break
		}
		unit, suffix = unit*1024, next
	}
	text = sign + strconv.FormatUint(size/unit, 10)
	if tenths := size % unit * 10 / unit; tenths > 0 && size/unit < 100 {
		text += "." + strconv.FormatUint(tenths, 10)
	}
	return text + suffix, suffix != ""
}

// Count returns "1 disk" or "2 disks".
func Count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// List joins the first few names with commas, and counts the rest.
func List(names []string, most int) string {
	if more := len(names) - most; more > 0 {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), more)
	}
	return strings.Join(names, ", ")
}

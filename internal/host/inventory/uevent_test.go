package inventory

import (
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

const added = "add@/devices/x/sda\x00ACTION=add\x00DEVPATH=/devices/x/sda\x00SUBSYSTEM=block\x00DEVNAME=sda\x00SEQNUM=7\x00"

func TestOnlyAKernelsMessageParsesAsAUevent(t *testing.T) {
	if subsystem, name, ok := parseUevent([]byte(added)); !ok || subsystem != "block" || name != "sda" {
		t.Errorf("got %q, %q, %v", subsystem, name, ok)
	}
	for _, message := range []string{"", "add@/x", "libudev\x00ACTION=add\x00DEVPATH=/x", "add@x\x00ACTION=add\x00DEVPATH=x", "add@/x\x00ACTION=remove\x00DEVPATH=/x"} {
		if _, name, ok := parseUevent([]byte(message)); ok {
			t.Errorf("%q names %q", message, name)
		}
	}
}

func TestOnlyTheKernelsUeventsOfDisksAreHeard(t *testing.T) {
	kernel, process := &unix.SockaddrNetlink{}, &unix.SockaddrNetlink{Pid: 42}
	for _, c := range []struct {
		message     string
		from        unix.Sockaddr
		named, lost bool
	}{
		{added, kernel, true, false},
		{added, process, false, false},
		{strings.ReplaceAll(added, "block", "usb"), kernel, false, false},
		{strings.ReplaceAll(added, "sda", "loop2048"), kernel, false, false},
		{"cut short", kernel, false, true},
		{"cut short", process, false, false},
	} {
		heard := newChanges()
		heard.receive([]byte(c.message), c.from)
		if names, lost := heard.take(); names["sda"] != c.named || lost != c.lost || (len(heard.wake) > 0) != (c.named || c.lost) {
			t.Errorf("%+v: got %v, lost: %v", c, names, lost)
		}
	}
}

func BenchmarkInput(b *testing.B) {
	for _, fields := range []int{10, 100} {
		b.Run(fmt.Sprint("uevent of ", fields, " fields"), func(b *testing.B) {
			message := []byte(added + strings.Repeat("DEVTYPE=disk\x00", fields-5))
			for b.Loop() {
				if _, _, ok := parseUevent(message); !ok {
					b.Fatal("it does not parse")
				}
			}
		})
	}
}

func FuzzUevent(f *testing.F) {
	f.Add([]byte(added))
	f.Fuzz(func(t *testing.T, message []byte) {
		header, _, _ := strings.Cut(string(message), "\x00")
		if _, name, ok := parseUevent(message); ok && (!strings.Contains(header, "@/") || !strings.Contains(header, name)) {
			t.Errorf("%q names %q", message, name)
		}
	})
}

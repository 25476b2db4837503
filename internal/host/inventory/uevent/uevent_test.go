package uevent

import (
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

const added = "add@/devices/x/sda\x00ACTION=add\x00DEVPATH=/devices/x/sda\x00SUBSYSTEM=block\x00DEVNAME=sda\x00SEQNUM=7\x00"

func TestParseReadsAKernelMessage(t *testing.T) {
	got, err := Parse([]byte(added))
	if want := (Event{Add, "/devices/x/sda", "block", "sda"}); err != nil || got != want {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestParseRefusesOtherMessages(t *testing.T) {
	for _, message := range []string{"", "add@/x", "libudev\x00ACTION=add\x00DEVPATH=/x", "add@x\x00ACTION=add\x00DEVPATH=x", "add@/x\x00ACTION=remove\x00DEVPATH=/x"} {
		if got, err := Parse([]byte(message)); err == nil {
			t.Errorf("%q gave %+v", message, got)
		}
	}
}

func BenchmarkInput(b *testing.B) {
	for _, fields := range []int{10, 100} {
		b.Run(fmt.Sprint(fields, " fields"), func(b *testing.B) {
			message := []byte(added + strings.Repeat("DEVTYPE=disk\x00", fields-5))
			for b.Loop() {
				if _, err := Parse(message); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(added))
	f.Fuzz(func(t *testing.T, message []byte) {
		e, err := Parse(message)
		if err != nil {
			return
		}
		again, err := Parse(fmt.Appendf(nil, "%s@%s\x00ACTION=%[1]s\x00DEVPATH=%[2]s\x00SUBSYSTEM=%s\x00DEVNAME=%s\x00", e.Action, e.DevPath, e.Subsystem, e.DevName))
		if err != nil || again != e || !strings.HasPrefix(e.DevPath, "/") {
			t.Errorf("%+v came back as %+v: %v", e, again, err)
		}
	})
}

func TestOnlyTheKernelAndTheChosenSubsystemsAreHeard(t *testing.T) {
	kernel, process := &unix.SockaddrNetlink{}, &unix.SockaddrNetlink{Pid: 42}
	for _, c := range []struct {
		subsystems []string
		message    string
		from       unix.Sockaddr
		want       Action // empty for unheard
	}{
		{nil, added, kernel, Add},
		{[]string{"usb", "block"}, added, kernel, Add},
		{[]string{"usb"}, added, kernel, ""},
		{nil, added, process, ""},
		{[]string{"usb"}, "cut short", kernel, Overflow},
	} {
		if e, heard := (&Listener{subsystems: c.subsystems}).accept([]byte(c.message), c.from); heard != (c.want != "") || heard && e.Action != c.want {
			t.Errorf("%+v: got %+v, heard: %v", c, e, heard)
		}
	}
}

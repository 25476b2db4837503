package uevent

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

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

func listen(t *testing.T, subsystems ...string) *Listener {
	l, err := Listen(subsystems...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func await(t *testing.T, l *Listener, want Event) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	for {
		got, err := l.Next(ctx)
		if err != nil {
			t.Fatalf("waiting for %+v: %v", want, err)
		}
		if got == want {
			return
		}
	}
}

func TestAttachingADiskIsHeard(t *testing.T) {
	l := listen(t, "block")
	name := filepath.Base(testbed.NewDisk(t, 1<<20).Path)
	await(t, l, Event{Change, "/devices/virtual/block/" + name, "block", name})
}

func TestLostEventsAreReported(t *testing.T) {
	l := listen(t, "none")
	raw, err := l.socket.SyscallConn()
	if err != nil {
		t.Fatal(err)
	}
	var shrinkErr error
	err = raw.Control(func(fd uintptr) { shrinkErr = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, 0) })
	if err := errors.Join(err, shrinkErr); err != nil {
		t.Fatal(err)
	}
	for range 5 {
		testbed.NewDisk(t, 1<<20).Detach(t)
	}
	await(t, l, Event{Action: Overflow})
}

func TestNextEndsWithItsContextOrOnClose(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	if _, err := listen(t, "none").Next(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
	l := listen(t, "none")
	time.AfterFunc(10*time.Millisecond, func() { _ = l.Close() })
	if e, err := l.Next(t.Context()); err == nil {
		t.Errorf("got %+v after Close", e)
	}
}

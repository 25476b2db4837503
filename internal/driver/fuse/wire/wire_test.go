package wire_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/driver/fuse/wire"
	"berth.io/berth/internal/testbed"
)

// released are what stand-ins in running containers send. An agent must go on reading them.
var released = map[string]wire.Request{
	`{"mount":{"point":3,"options":"rw"}}`:               {Mount: &wire.Mount{Point: 3, Options: "rw"}},
	`{"unmount":{"parent":4,"name":"bW50","lazy":true}}`: {Unmount: &wire.Unmount{Parent: 4, Name: []byte("mnt"), Lazy: true}},
}

func TestTheRequestsOfRunningContainersAreRead(t *testing.T) {
	for text, want := range released {
		got, err := wire.ReadRequest(strings.NewReader(text))
		testbed.Check(t, err)
		testbed.WantEqual(t, text, got, want)
	}
}

func TestABadRequestIsRefused(t *testing.T) {
	for text, want := range map[string]string{
		"": "not understood", `{"mount":{"point":-1}}`: "not understood", `{"remount":{}}`: "not understood",
		"{}": "either mount or unmount", `{"mount":{},"unmount":{}}`: "either mount or unmount",
		`{"unmount":{"name":"Li4="}}`: `".." is not the name`, `{"unmount":{"name":"YS9i"}}`: `"a/b" is not the name`,
		strings.Repeat(" ", wire.MaxRequest) + "{}": "longer than the limit",
	} {
		_, err := wire.ReadRequest(strings.NewReader(text))
		testbed.WantError(t, err, want)
	}
}

func TestACallerLearnsOfARefusalThatCameBeforeItsRequestAndOfNoReply(t *testing.T) {
	for _, refusal := range []error{errors.New("too many"), nil} {
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
		testbed.Check(t, err)
		want := wire.ErrNoReply
		if refusal != nil {
			testbed.Check(t, wire.Reply(pair[0], refusal))
			want = refusal
		}
		testbed.Check(t, unix.Close(pair[0]))
		_, err = wire.Call(pair[1], wire.Request{})
		testbed.WantError(t, err, want.Error())
		testbed.Check(t, unix.Close(pair[1]))
	}
}

func FuzzARequestNamesOneThingInOneDirectory(f *testing.F) {
	for text := range released {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		request, err := wire.ReadRequest(bytes.NewReader(data))
		if err != nil {
			return
		}
		if (request.Mount == nil) == (request.Unmount == nil) || len(data) > wire.MaxRequest {
			t.Fatalf("%q gives %+v", data, request)
		}
		if u := request.Unmount; u != nil {
			if path := filepath.Join("/parent", string(u.Name)); filepath.Dir(path) != "/parent" || bytes.ContainsRune(u.Name, os.PathSeparator) {
				t.Errorf("%q leads to %s", data, path)
			}
		}
	})
}

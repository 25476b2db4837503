package filesystem

import (
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"golang.org/x/sys/unix"
)

const label = `context="system_u:object_r:container_file_t:s0:c1,c2"`

func TestOptionsAreReadAsMountReadsThem(t *testing.T) {
	for options, want := range map[string]mountArguments{
		"defaults nofail,noauto _netdev,, comment=a x-systemd.requires=b X-mount.mkdir nouser user=me rshared": {},
		`x-note="a,ro" comment="b,device=c"`: {},
		"ro noexec rw,exec noatime":          {flags: unix.MS_NOATIME},
		"user exec":                          {flags: unix.MS_NOSUID | unix.MS_NODEV},
		"dev group ro=recursive":             {flags: unix.MS_NOSUID | unix.MS_NODEV | unix.MS_RDONLY},
		"user_xattr,lazytime commit=5":       {unix.MS_LAZYTIME, []string{"user_xattr", "commit=5"}},
		label + ",sync":                      {unix.MS_SYNCHRONOUS, []string{label}},
	} {
		if got, err := parseOptions(strings.Fields(options)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v; want %+v", options, got, err, want)
		}
	}
}

func TestALabelReachesOnlyAKernelThatHasAPolicy(t *testing.T) {
	for _, c := range []struct {
		filesystems, current string
		want                 []string
	}{
		{"\text4\n", "unconfined\n", []string{"discard"}},
		{"nodev\tselinuxfs\n", "kernel\x00", []string{"discard"}},
		{"nodev\tselinuxfs\n", "system_u:system_r:spc_t:s0\x00", []string{label, "discard"}},
		{"nodev\tsmackfs\n", "_", []string{"smackfsroot=a", "discard"}},
	} {
		proc := t.TempDir()
		if err := os.CopyFS(proc, fstest.MapFS{"filesystems": {Data: []byte(c.filesystems)}, "self/attr/current": {Data: []byte(c.current)}}); err != nil {
			t.Fatal(err)
		}
		if got := withoutIdleLabels([]string{label, "smackfsroot=a", "discard"}, proc); !slices.Equal(got, c.want) {
			t.Errorf("with %q and %q: got %q", c.filesystems, c.current, got)
		}
	}
}

func FuzzOptions(f *testing.F) {
	f.Add(label + ",ro,x-a")
	f.Add(`a="b,device=c",user`)
	f.Fuzz(func(t *testing.T, options string) {
		m, err := parseOptions([]string{options})
		if err != nil {
			return
		}
		for part := range strings.SplitSeq(strings.Join(m.data, ","), ",") {
			if name, _, _ := strings.Cut(part, "="); slices.Contains(strings.Fields("device logdev rtdev journal_dev journal_path source"), name) {
				t.Errorf("the kernel would get %q", part)
			}
		}
		if again, err := parseOptions(m.data); err != nil || again.flags != 0 || !slices.Equal(again.data, m.data) {
			t.Errorf("%q is read again as %+v: %v", m.data, again, err)
		}
	})
}

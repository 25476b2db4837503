package options_test

import (
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/driver/fuse/options"
	"berth.io/berth/internal/testbed"
)

const safe = unix.MS_NOSUID | unix.MS_NODEV

func restricted(list string) (options.Options, error) {
	asked, err := options.Parse(list)
	if err != nil {
		return asked, err
	}
	return asked.Restrict()
}

func TestWhatTheLibrariesSendIsUnderstood(t *testing.T) {
	for list, want := range map[string]options.Options{
		"": {Source: "/dev/fuse", Flags: safe},
		"rw,nosuid,nodev,allow_other,default_permissions,nonempty,subtype=s3fs": {
			Source: "s3fs", Subtype: "s3fs", Flags: safe, Kernel: []string{"allow_other", "default_permissions"},
		},
		`fsname=a\,b\\c=d,max_read=0131072,auto_unmount,x-gvfs-notrash,user=me`: {Source: `a,b\c=d`, Flags: safe, Kernel: []string{"max_read=131072"}, AutoUnmount: true},
		"ro,noexec,exec,strictatime,noatime,suid,dev,user_id=0,fd=1":            {Source: "/dev/fuse", Flags: safe | unix.MS_RDONLY | unix.MS_NOATIME},
		"fsname=a b\n\u00a0,subtype=-":                                          {Source: "a b%0A%C2%A0", Subtype: "%2D", Flags: safe},
		"fsname=" + strings.Repeat("é", 200):                                    {Source: strings.Repeat("%C3%A9", 43)[:255], Flags: safe},
	} {
		got, err := restricted(list)
		testbed.Check(t, err)
		testbed.WantEqual(t, list, got, want)
	}
}

func TestARefusedOptionIsNamed(t *testing.T) {
	for _, option := range []string{"blkdev", "blksize=512", "bind", "remount", "context=x", "allow_other=1", "ro=1", "max_read=-1", "max_read=4294967296", "source=/dev/sda"} {
		_, err := restricted("rw," + option + ",nodev")
		testbed.WantError(t, err, `"`+option+`"`)
	}
}

func TestOnlyACallerWithPrivilegeKeepsUnsafeOptions(t *testing.T) {
	asked, err := options.Parse("suid,dev,blkdev,subtype=ntfs,blksize=4096")
	testbed.Check(t, err)
	testbed.WantEqual(t, "the flags", asked.Flags, 0)
	testbed.WantEqual(t, "the unsafe options", asked.Unsafe(), []string{"suid", "dev"})
	testbed.WantEqual(t, "the type", asked.Type(), "fuseblk.ntfs")
	testbed.WantEqual(t, "the kernel's options", asked.ForKernel(3, unix.S_IFDIR|0o755, 1, 2), []string{"fd=3", "rootmode=40000", "user_id=1", "group_id=2", "blksize=4096"})
}

func FuzzRestrictedOptionsAreSafe(f *testing.F) {
	for _, seed := range []string{"rw,suid,allow_other,max_read=1", `fsname=a\,blkdev,subtype=\`, "fsname=\xff\u2028,dev"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, list string) {
		o, err := restricted(list)
		if err != nil {
			return
		}
		unprintable := strings.ContainsFunc(o.Source+o.Subtype, func(r rune) bool { return r < ' ' || r > '~' })
		unknown := slices.ContainsFunc(o.Kernel, func(option string) bool {
			return !slices.Contains([]string{"allow_other", "default_permissions", "max_read="}, strings.TrimRight(option, "0123456789"))
		})
		if o.Flags&safe != safe || o.Flags&(unix.MS_BIND|unix.MS_REMOUNT|unix.MS_MOVE) != 0 || o.BlockDevice || unprintable || unknown || o.Source == "" || len(o.Source) > 255 {
			t.Errorf("%q gives %+v", list, o)
		}
	})
}

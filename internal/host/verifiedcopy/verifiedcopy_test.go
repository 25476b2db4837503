package verifiedcopy

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/testbed"
)

const sparseBytes = 64 * units.Gi

func quiet(Stage, int64) {}

// acl lets one more user read, in the kernel's format.
func acl(user uint32) []byte {
	data := binary.LittleEndian.AppendUint32(nil, 2)
	for _, e := range [][3]uint32{{1, 7, 1<<32 - 1}, {2, 4, user}, {4, 5, 1<<32 - 1}, {0x10, 5, 1<<32 - 1}, {0x20, 0, 1<<32 - 1}} {
		data = binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(data, e[0]|e[1]<<16), e[2])
	}
	return data
}

func writeAt(path, text string, offset int64) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o640)
	if err != nil {
		return err
	}
	_, err = file.WriteAt([]byte(text), offset)
	return errors.Join(err, file.Close())
}

// sample returns a tree with all that needs no privilege to make.
func sample(t *testing.T) string {
	top := t.TempDir()
	testbed.Command(t, "sh", "-ec", `cd "$0"; mkdir -p base/empty; echo rows > base/table; ln base/table alias; cp -p base/table twin
		ln -s /nowhere dangling; ln -s .. base/up; mkfifo pipe; : > '-odd
name'; chmod 644 alias; chmod 4750 twin; chmod 2750 .`, top)
	testbed.Check(t,
		writeAt(top+"/sparse", "middle", sparseBytes/2), os.Truncate(top+"/sparse", sparseBytes), writeAt(top+"/holed", "end", 3*units.Mi),
		unix.Setxattr(top+"/base/table", "user.sum", []byte("1"), 0), unix.Setxattr(top, "user.top", nil, 0),
		unix.Setxattr(top+"/base", "system.posix_acl_access", acl(7), 0), unix.Setxattr(top+"/base", "system.posix_acl_default", acl(8), 0),
		unix.Mknod(top+"/socket", unix.S_IFSOCK|0o600, 0),
	)
	return top
}

func copied(t *testing.T, from string) (to string, totals Totals) {
	t.Helper()
	to = t.TempDir()
	testbed.Check(t, os.Mkdir(filepath.Join(to, lostAndFound), 0o700))
	totals, err := Tree(t.Context(), from, to, quiet)
	testbed.Check(t, err)
	return to, totals
}

// wantCaught damages one path of a fresh copy, and puts the times back so that they give nothing away.
func wantCaught(t *testing.T, from, path, what string, damage func(path string) error) {
	t.Helper()
	to, _ := copied(t, from)
	testbed.Check(t, damage(filepath.Join(to, path)))
	for _, name := range []string{path, filepath.Dir(path)} {
		var stat unix.Stat_t
		if unix.Lstat(filepath.Join(from, name), &stat) == nil && !strings.HasPrefix(what, "time") {
			_ = unix.UtimesNanoAt(unix.AT_FDCWD, filepath.Join(to, name), []unix.Timespec{stat.Atim, stat.Mtim}, unix.AT_SYMLINK_NOFOLLOW) // It may be gone.
		}
	}
	_, err := Compare(t.Context(), from, to, quiet)
	if d, ok := errors.AsType[*Difference](err); !ok || !strings.HasPrefix(d.What, what) {
		t.Errorf("damage to %s gives %v, want a difference in its %s", path, err, what)
	}
}

func TestATreeIsCopiedWithItsHolesAndLinks(t *testing.T) {
	to, totals := copied(t, sample(t))
	testbed.WantEqual(t, "the totals", totals, Totals{Files: 10, Bytes: sparseBytes + 3*units.Mi + 3 + 2*5})
	var stat unix.Stat_t
	for _, name := range []string{"sparse", "holed"} {
		if testbed.Check(t, unix.Stat(filepath.Join(to, name), &stat)); stat.Blocks*512 > units.Mi {
			t.Errorf("%s takes %d sectors", name, stat.Blocks)
		}
	}
	testbed.WantEqual(t, "the files", testbed.Command(t, "sh", "-ec", `cd "$0"; echo $(stat -c '%a %h' twin alias) $(readlink dangling) $(cat alias)`, to), "4750 1 644 2 /nowhere rows\n")
}

func TestEachKindOfDifferenceIsCaught(t *testing.T) {
	from := sample(t)
	write := func(offset int64) func(string) error {
		return func(path string) error { return writeAt(path, "X", offset) }
	}
	set := func(name string, value []byte) func(string) error {
		return func(path string) error { return unix.Setxattr(path, name, value, 0) }
	}
	shell := func(script string) func(string) error {
		return func(path string) error {
			testbed.Command(t, "sh", "-ec", `cd "$(dirname "$0")"; `+script, path)
			return nil
		}
	}
	for _, c := range []struct {
		path, what string
		damage     func(string) error
	}{
		{"base/table", "contents", write(0)},
		{"holed", "contents", write(units.Mi)},
		{"holed", "contents", write(3*units.Mi + 2)},
		{"sparse", "contents", write(units.Gi + 5)},
		{"sparse", "contents", write(sparseBytes - 1)},
		{"sparse", "contents", shell("truncate -s 0 sparse; truncate -s 64G sparse")},
		{"holed", "size", write(4 * units.Mi)},
		{"base/empty", `entries: only one side has "empty"`, os.Remove},
		{"zzz", `entries: only one side has "zzz"`, write(0)},
		{"pipe", "type", shell("rm pipe; : > pipe")},
		{"dangling", "link target", shell("ln -sfn /elsewhere dangling")},
		{"alias", "hard links", shell("cp -a alias new; mv new alias")},
		{"twin", "hard links", shell("ln -f alias twin")},
		{"twin", "mode", shell("chmod u-s twin")},
		{".", "mode", func(path string) error { return os.Chmod(path, 0o777) }},
		{"twin", "time", shell("touch -d 2001-01-01 twin")},
		{"dangling", "time", shell("touch -h -d 2001-01-01 dangling")},
		{"base/table", "extended", set("user.sum", []byte("2"))},
		{"twin", "extended", set("user.more", nil)},
		{".", "extended", func(path string) error { return unix.Removexattr(path, "user.top") }},
		{"base", "extended", set("system.posix_acl_access", acl(9))},
		{"base", "extended", set("system.posix_acl_default", acl(9))},
	} {
		wantCaught(t, from, c.path, c.what, c.damage)
	}
}

func TestAWriteToAFileThatWasComparedAlreadyIsNoticed(t *testing.T) {
	from := sample(t)
	_, err := Tree(t.Context(), from, t.TempDir(), func(stage Stage, bytes int64) {
		if stage == Comparing && bytes > units.Gi {
			testbed.Check(t, writeAt(from+"/alias", "late", 5))
		}
	})
	testbed.WantError(t, err, ErrChanged.Error())
}

func TestAnEmptySourceAndAnOccupiedTargetAreRefused(t *testing.T) {
	blank, salvaged := t.TempDir(), t.TempDir()
	testbed.Check(t, os.Mkdir(blank+"/lost+found", 0o700), os.MkdirAll(salvaged+"/lost+found/#12", 0o700))
	_, err := Tree(t.Context(), blank, t.TempDir(), quiet)
	testbed.WantError(t, err, ErrEmpty.Error())
	for _, to := range []string{sample(t), salvaged} {
		_, err = Tree(t.Context(), sample(t), to, quiet)
		testbed.WantError(t, err, ErrOccupied.Error())
	}
}

func TestADeviceIsCopiedOverWhatWasThereAndStaysThin(t *testing.T) {
	const size = 8*units.Mi + 512
	from, to := t.TempDir()+"/old", t.TempDir()+"/new"
	testbed.Check(t, writeAt(from, "end", size-3), writeAt(to, "stale", 2*units.Mi))
	_, err := Device(t.Context(), from, to, quiet)
	testbed.WantError(t, err, "no space")

	testbed.Check(t, os.Truncate(to, 2*size))
	totals, err := Device(t.Context(), from, to, quiet)
	want, err1 := os.ReadFile(from)
	got, err2 := os.ReadFile(to)
	var stat unix.Stat_t
	testbed.Check(t, err, err1, err2, unix.Stat(to, &stat))
	if totals.Bytes != size || !bytes.Equal(got[:size], want) || stat.Blocks*512 > 2*units.Mi {
		t.Errorf("the copy has the totals %+v, takes %d sectors, or differs", totals, stat.Blocks)
	}

	_, err = Device(t.Context(), from, to, func(stage Stage, bytes int64) {
		if stage == Copying && bytes == size {
			testbed.Check(t, writeAt(to, "X", size-1))
		}
	})
	testbed.WantError(t, err, "differs in its contents")
}

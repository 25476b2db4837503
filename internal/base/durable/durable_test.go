package durable_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/testbed"
)

func TestAFileIsReplacedWholeOrNotAtAll(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "file")
	testbed.Check(t, durable.WriteFile(path, []byte("a long first text"), 0o600), durable.WriteFile(path, []byte("second"), 0o664))
	err := durable.WriteStamped(path, 0o600, func(durable.Stamp) ([]byte, error) { return []byte("half"), errors.New("cannot encode") })
	testbed.WantError(t, err, "cannot encode")
	text, err1 := os.ReadFile(path)
	info, err2 := os.Stat(path)
	entries, err3 := os.ReadDir(dir)
	testbed.Check(t, err1, err2, err3)
	if string(text) != "second" || info.Mode() != 0o664 || len(entries) != 1 {
		t.Errorf("the file has %q and the mode %v, among %v", text, info.Mode(), entries)
	}
}

func TestAStampFollowsARenameAndNotACopy(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	var written durable.Stamp
	testbed.Check(t, durable.WriteStamped(path, 0o600, func(s durable.Stamp) ([]byte, error) { written = s; return nil, nil }))
	testbed.Check(t, os.Rename(path, path+".moved"), os.WriteFile(path, nil, 0o600))
	moved, err := os.Open(path + ".moved")
	testbed.Check(t, err)
	defer moved.Close()
	same, err1 := durable.StampOfFile(moved)
	other, err2 := durable.StampOf(path)
	testbed.Check(t, err1, err2)
	if same != written || other == written {
		t.Errorf("it was written as %v, is now %v, and its copy is %v", written, same, other)
	}
}

func TestALockHasOneHolderUntilItIsClosed(t *testing.T) {
	path := filepath.Join(t.TempDir(), "lock")
	first, err := durable.Lock(path)
	testbed.Check(t, err)
	if _, err := durable.Lock(path); !errors.Is(err, durable.ErrLocked) {
		t.Errorf("a second lock gave %v", err)
	}
	testbed.Check(t, first.Close())
	second, err := durable.Lock(path)
	testbed.Check(t, err, second.Close())
}

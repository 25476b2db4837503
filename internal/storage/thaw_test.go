//go:build root

package storage_test

import (
	"context"
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/volumes"
)

// silentMirror is an API server that does not answer.
type silentMirror struct{ ledger.Mirror }

func (silentMirror) Load(context.Context) (ledger.Owners, error) {
	return ledger.Owners{}, context.DeadlineExceeded
}

func TestASourceThatACrashLeftFrozenIsThawedWithNoMirror(t *testing.T) {
	const freeze, thaw = 0xc0045877, 0xc0045878
	n, staging := newNode(t, filePool("p", t.TempDir(), "")), t.TempDir()
	source := must(n.Volumes.Create(t.Context(), demand("v")))
	v := must(n.Volumes.Lock(t.Context(), "v"))
	check(t, v.Stage(t.Context(), volumes.Staging{Path: staging}))
	v.Unlock()
	must(n.Volumes.Reserve(t.Context(), []placement.Demand{placement.SnapshotOf(source.Origin(), "s", "")}))

	root := must(os.Open(staging))
	staysFrozen := func(through func()) bool {
		check(t, unix.IoctlSetInt(int(root.Fd()), freeze, 0))
		through()
		return unix.IoctlSetInt(int(root.Fd()), thaw, 0) == nil
	}
	thawSources := func() { storage.ThawSources(n.config.Root, n.config.Log) }
	if !staysFrozen(thawSources) {
		t.Error("it was thawed under an engine that may be copying it")
	}
	if n.close(); staysFrozen(thawSources) {
		t.Error("ThawSources left it frozen")
	}
	if staysFrozen(func() {
		config := n.config
		config.Mirror = silentMirror{}
		_, err := storage.Open(t.Context(), config)
		wantError(t, err, context.DeadlineExceeded)
	}) {
		t.Error("Open left it frozen")
	}
	check(t, errors.Join(root.Close(), unix.Unmount(staging, 0)))
	n.open()
}

package lvm2

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/blockdev"
)

// defaultDeadline ends a command that waits for a lock or a disk which never answers.
const defaultDeadline = 3 * time.Minute

// bounded is run under the Tool's deadline, which starts anew for as long as thin_check runs.
// That takes time in proportion to a thin pool, and lvm holds the group's lock meanwhile.
func (t Tool) bounded(ctx context.Context, c *invocation) ([]byte, error) {
	limit := cmp.Or(t.Deadline, defaultDeadline)
	late := failure{c.args[0], fmt.Errorf("no answer in %v: %w", limit, context.DeadlineExceeded)}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer async.Start(ctx, func(ctx context.Context) {
		for start := time.Now(); async.Sleep(ctx, limit/10) == nil; {
			if t.Checking() {
				start = time.Now()
			} else if time.Since(start) >= limit {
				cancel(late)
			}
		}
	})()
	out, err := t.run(ctx, c)
	if err != nil && errors.Is(context.Cause(ctx), late) {
		err = late
	}
	return out, err
}

// Checking says whether thin_check is reading a thin pool on the Tool's devices, whoever started it.
func (t Tool) Checking() bool {
	return slices.ContainsFunc(t.Devices, func(path string) bool {
		number, ok := blockdev.NumberAt(path)
		return ok && t.checkingAbove(filepath.Join("/sys/dev/block", number.String()))
	})
}

// checkingAbove looks for a pool's metadata that is open, and has no pool on it yet. It
// never looks above a volume, where a tenant may have thin pools of its own.
func (t Tool) checkingAbove(sysfs string) bool {
	holders, _ := filepath.Glob(filepath.Join(sysfs, "holders", "dm-*")) // The pattern is valid.
	return slices.ContainsFunc(holders, func(holder string) bool {
		name := files.Text(holder, "dm/name")
		if !strings.HasSuffix(name, "_tmeta") {
			return (strings.Contains(name, "_tmeta_") || moveDevice.MatchString(name)) && t.checkingAbove(holder)
		}
		above, _ := files.Names(filepath.Join(holder, "holders"))
		status, err := t.ask(unix.DM_DEV_STATUS, name)
		return len(above) == 0 && err == nil && status.Open_count > 0
	})
}

var moveDevice = regexp.MustCompile(`[^-]-pvmove\d+$`)

// AwaitCheck returns once the Tool is not Checking. A thin_check outlives an lvm that is killed, and keeps another from starting.
func (t Tool) AwaitCheck(ctx context.Context) error {
	for t.Checking() {
		if err := async.Sleep(ctx, time.Second/4); err != nil {
			return err
		}
	}
	return nil
}

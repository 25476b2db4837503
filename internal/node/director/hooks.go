package director

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/client-go/util/exec"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/backup"
)

const (
	// holdSlack is how long a node waits for its hooks beyond their timeouts.
	holdSlack = time.Minute
	execPause = 500 * time.Millisecond
	// quotedBytes is how much of a failed command's last output is shown.
	quotedBytes = 300
)

// hooks is the run of one backup's commands. Once it has begun, those that come after are run whatever becomes of the backup.
type hooks struct {
	commands []backup.Command
	// release is nil until it has begun.
	release func()

	mu sync.Mutex
	// ready says that the commands before have succeeded, and ended that all have run.
	ready, ended bool
	failure      error
}

func (h *hooks) state() (ready, ended bool, failure error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.ready, h.ended, h.failure
}

// holdSeconds is a BackupTake's, for hooks that may be nil.
func (h *hooks) holdSeconds() int32 {
	if h == nil {
		return 0
	}
	if ready, _, _ := h.state(); ready {
		return 0
	}
	hold := holdSlack
	for _, c := range h.commands {
		hold += c.Timeout
	}
	return int32(hold / time.Second)
}

// spoilt says whether a running backup has hooks that this Director has not been able to take up.
func (h *hooks) spoilt(b *v1alpha1.Backup) bool { return h == nil && b.Status.HooksDue }

// followHooks takes a Backup's hooks as far as its node's stage allows, and says why they have failed, if they have.
func (p *pass) followHooks(ctx context.Context, b *v1alpha1.Backup, stage v1alpha1.BackupStage, abandoned bool) (failure string, _ error) {
	h := p.hooks[b.UID]
	if h == nil {
		pods, err := p.podsIn(ctx, b.Namespace)
		if err != nil {
			return "", err
		}
		h = &hooks{failure: errors.New("berth was stopped while its hooks were due")}
		if policy := p.policy(b.Status.Policy); policy != nil {
			h.commands = backup.Commands(policy.Spec.Hooks, pods, backup.Names(b.Status.Claims))
		}
		p.hooks[b.UID] = h
		p.startHooks(ctx, h)
	}
	switch {
	case h.release == nil && abandoned:
		b.Status.HooksDue = false
		return "", nil
	case h.release == nil && stage == v1alpha1.BackupStageHolding:
		p.startHooks(ctx, h)
	case h.release != nil && (abandoned || stage == v1alpha1.BackupStageStoring || stage == v1alpha1.BackupStageDone):
		h.release()
	}
	_, ended, err := h.state()
	if b.Status.HooksDue = !ended; err != nil {
		return err.Error(), nil
	}
	return "", nil
}

// startHooks runs the commands before, unless they have failed already, and once it is released those after, in the reverse order.
func (d *Director) startHooks(ctx context.Context, h *hooks) {
	held, release := context.WithCancel(ctx)
	h.release = release
	note := func(ready, ended bool, err error) {
		h.mu.Lock()
		h.ready, h.ended, h.failure = ready, ended, err
		h.mu.Unlock()
		d.Wake()
	}
	err, begun := h.failure, h.commands
	d.tasks.Go(func() {
		for i := 0; i < len(h.commands) && err == nil; i++ {
			// It is not cut short, since it might then take effect after the command that is to undo it.
			begun, err = h.commands[:i+1], d.exec(context.WithoutCancel(ctx), h.commands[i], h.commands[i].Before, false)
		}
		ready := err == nil
		if note(ready, false, err); ready {
			<-held.Done()
		}
		for _, c := range slices.Backward(begun) {
			if failed := d.exec(context.WithoutCancel(ctx), c, c.After, true); failed != nil && err != nil {
				err = fmt.Errorf("%w; %w", err, failed)
			} else {
				err = cmp.Or(err, failed)
			}
		}
		note(ready, true, err)
	})
}

// exec runs a command. One that comes after is tried until its timeout, for as long as it may not have reached its pod.
func (d *Director) exec(ctx context.Context, c backup.Command, argv []string, after bool) error {
	if len(argv) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	for {
		var output tail
		err := d.plane.Exec(ctx, c.Pod, c.Container, argv, &output)
		if err == nil {
			return nil
		} else if ctx.Err() != nil {
			err = fmt.Errorf("it has not ended after %v", c.Timeout)
		}
		if _, ran := errors.AsType[exec.ExitError](err); !after || ran || errors.Is(err, model.ErrInvalid) || async.Sleep(ctx, execPause) != nil {
			return fmt.Errorf("the %q hook, in container %s of pod %s: %s", map[bool]string{false: "before", true: "after"}[after], c.Container, c.Pod.Name,
				strings.TrimSuffix(err.Error()+": "+output.String(), ": "))
		}
	}
}

// releaseHooks ends the hooks of the Backups that are gone, and forgets those that are no longer due.
func (p *pass) releaseHooks() {
	for uid, h := range p.hooks {
		if !slices.ContainsFunc(p.backups, func(b *v1alpha1.Backup) bool { return b.UID == uid && (b.Status.HooksDue || !b.Status.Ended()) }) {
			if delete(p.hooks, uid); h.release != nil {
				h.release()
			}
		}
	}
}

// tail keeps the end of what is written to it.
type tail struct {
	mu   sync.Mutex
	text []byte
}

func (t *tail) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.text = append(t.text, p...)
	t.text = t.text[max(0, len(t.text)-quotedBytes):]
	return len(p), nil
}

func (t *tail) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return string(bytes.TrimSpace(bytes.ToValidUTF8(t.text, nil)))
}

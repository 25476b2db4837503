package lvm

import (
	"context"
	"errors"
	"time"

	"berth.io/berth/internal/storage/pool"
)

// checkPatience is how much of thin_check's time Repair waits for.
const checkPatience = 5 * time.Second

// errChecking refuses a change that would wait for a thin_check, which may take hours.
var errChecking = pool.Retry{Err: errors.New("thin_check is checking a thin pool of its volume group, which can take long")}

// Repair is repair, but returns early if activating a thin pool takes a long check. The
// repair then goes on by itself, and until it ends the group refuses other changes.
func (b Client) Repair(ctx context.Context, group string) error {
	done := make(chan error, 1)
	go func() { done <- b.repair(ctx, group) }()
	for waited := time.Duration(0); waited < checkPatience; {
		select {
		case err := <-done:
			return err
		case <-time.After(time.Second):
			if b.tool(b.Group(group)).Checking() {
				waited += time.Second
			}
		}
	}
	b.edit(group, func(r *Report) { r.Checking = true })
	// Nothing waits for this, not even a shutdown.
	go func() {
		<-done //nolint:errcheck // The next Repair meets any error again.
		b.edit(group, func(r *Report) { r.Checking = false })
	}()
	return errChecking
}

package storage

import (
	"context"
	"errors"
	"time"
)

// lastChoreRetry is the longest pause between tries, each of which runs lvm.
const lastChoreRetry = 30 * time.Second

// chore repeats a step, on one task for each key, for as long as there is work.
func (c *Core) chore(key string, due func() bool, step func(context.Context) error) {
	if !due() {
		return
	}
	release, busy := c.chores.Try(key)
	if busy != nil {
		return
	}
	// Work that comes as the task ends is found at the announcement.
	done := func() { release(); c.announce() }
	work := func() {
		defer done()
		for pause := firstWipeRetry; due() && c.life.Err() == nil; {
			if err := step(c.life); err == nil {
				pause = firstWipeRetry
				continue
			}
			select {
			case <-time.After(pause):
			case <-c.life.Done():
			}
			pause = min(4*pause, lastChoreRetry)
		}
	}
	if !c.spawn(work) {
		release()
	}
}

// startScrub zeroes and frees what deleted volumes have left in a group.
func (c *Core) startScrub(group string) {
	b := c.backends.lvm
	due := func() bool { return !b.NoDriver && len(b.Scrubbable(group)) > 0 }
	c.chore("scrub "+group, due, func(ctx context.Context) (all error) {
		for _, name := range b.Scrubbable(group) {
			if err := b.Scrub(ctx, group, name); err != nil && ctx.Err() == nil {
				c.config.Log.Warn("a deleted volume's space has yet to be freed", "volume", group+"/"+name, "error", err)
				all = errors.Join(all, err)
			}
		}
		return all
	})
}

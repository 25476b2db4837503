// Command tenant is the soak's workload. It writes and syncs checksummed blocks
// on one disk or volume, and reports to the journal if it meets a second holder,
// another's bytes, or the loss of a synced write. On the soak's order it also
// does what a careless tenant might.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/test/upstream/soak/journal"
)

const (
	pace = 100 * time.Millisecond
	// linger is how long it goes on writing after SIGTERM, as a database does.
	linger = 500 * time.Millisecond
)

type tenant struct {
	journal    journal.Journal
	pod, owner string
	medium     *medium
	layout     layout
	synced     uint64
}

func main() {
	t := &tenant{journal: "/journal"}
	flag.StringVar(&t.pod, "pod", "", "the pod's name")
	flag.StringVar(&t.owner, "owner", "", "whose the data is")
	path := flag.String("path", "", "the device or the volume's directory, with $VARIABLES")
	under := flag.String("under", "", "the directory that holds all loop devices' files that may be written")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), unix.SIGTERM)
	err := t.run(ctx, os.ExpandEnv(*path), *under)
	stop()
	if found, ok := errors.AsType[finding](err); ok {
		err = errors.Join(err, t.journal.Report(t.pod, string(found)))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func (t *tenant) run(ctx context.Context, path, under string) error {
	// Two pods of one node may share a claim, so they take turns.
	turn, err := t.journal.LockFile(t.owner)
	if err != nil {
		return err
	}
	defer turn.Close()
	for unix.Flock(int(turn.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		if time.Sleep(pace); ctx.Err() != nil {
			return nil
		}
	}
	if t.medium, err = newMedium(path, t.owner, under); err != nil {
		return err
	}
	hold, err := t.hold()
	if err != nil {
		return err
	}
	defer hold.Close()
	last, err := t.journal.Last(t.owner)
	if err != nil {
		return err
	}
	t.layout, t.synced = layout{t.owner, int(t.medium.size / blockBytes)}, last.Write
	if err := t.verify(0, t.layout.blocks); err != nil {
		return err
	}
	for left := linger; left > 0; time.Sleep(pace) {
		if ctx.Err() != nil {
			left -= pace
		}
		if err := t.write(); err != nil {
			return err
		}
		if err := t.obey(); err != nil {
			return err
		}
	}
	return t.verify(0, t.layout.blocks)
}

// hold locks the disk's name in the journal, until the file is closed.
func (t *tenant) hold() (*os.File, error) {
	file, err := t.journal.LockFile(t.medium.backing)
	if err != nil {
		return nil, err
	}
	if unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		holder, _ := io.ReadAll(file)
		if string(holder) == t.owner { // A process that is killed lets its locks go one by one.
			return file, unix.Flock(int(file.Fd()), unix.LOCK_EX)
		}
		return nil, finding(fmt.Sprintf("two holders: %s still has %s", holder, t.medium.backing))
	}
	_, err = file.WriteString(t.owner)
	return file, errors.Join(err, file.Truncate(int64(len(t.owner))))
}

func (t *tenant) verify(first, count int) error {
	blocks, err := t.medium.read(first, count)
	for i := 0; err == nil && i < count; i++ {
		err = t.layout.verify(first+i, blocks[i*blockBytes:][:blockBytes], t.synced)
	}
	return err
}

// write makes the next write, if the last one and the one that it replaces are still there.
func (t *tenant) write() error {
	next := t.synced + 1
	for _, write := range []uint64{t.synced, next} {
		if err := t.verify(t.layout.blockOf(write), 1); err != nil {
			return err
		}
	}
	if err := t.medium.write(t.layout.blockOf(next), t.layout.content(next)); err != nil {
		return err
	}
	t.synced = next
	return t.journal.Acknowledge(t.owner, journal.Ack{Write: next, Pod: t.pod})
}

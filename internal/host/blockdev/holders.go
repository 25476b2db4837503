package blockdev

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/files"
)

const (
	removalTimeout = 30 * time.Second
	loopPatience   = 5 * time.Second
)

// RemoveHolders takes down the device-mapper and md devices stacked on the
// devices or their partitions, as the host's udev leaves them after activating a
// tenant's LVM or RAID. If one also rests on another disk, or is of another kind,
// it removes none. The kernel refuses one that is open. Errors name the holder.
//
// That includes the holders of a loop device over them that has been detached, as a
// kubelet's is, and that only its holders keep. It is gone when this returns.
func (h Host) RemoveHolders(ctx context.Context, nodes ...Node) error {
	stack, err := h.stackOn(nodes)
	if err != nil {
		return err
	}
	commands := make([][]string, len(stack.holders))
	for i, holder := range stack.holders {
		if commands[i], err = h.removal(holder, stack); err != nil {
			return fmt.Errorf("%s is stacked on the disk and %w", h.describe(holder), err)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, removalTimeout)
	defer cancel()
	for i, argv := range commands {
		if _, err := command.Run(ctx, argv[0], argv[1:]...); err != nil {
			return fmt.Errorf("%s is stacked on the disk and could not be removed: %w", h.describe(stack.holders[i]), err)
		}
	}
	return h.awaitLoops(ctx, stack)
}

// awaitLoops gives the kernel a moment to free the stack's loop devices, now that they have no holders.
func (h Host) awaitLoops(ctx context.Context, s *stack) error {
	ctx, cancel := context.WithTimeout(ctx, loopPatience)
	defer cancel()
	for _, loop := range s.loops {
		for h.lingers(loop, s) {
			if async.Sleep(ctx, 10*time.Millisecond) != nil {
				return fmt.Errorf("%s is stacked on the disk and is still in use", loop)
			}
		}
	}
	return nil
}

// lingers says whether a loop device rests on the stack, and goes with its last user.
func (h Host) lingers(loop string, s *stack) bool {
	if _, guard := h.guardAt(loop); guard || files.Text(h.sysDir(loop), "loop/autoclear") != "1" {
		return false
	}
	number, backed := h.BackingDevice(loop)
	return backed && s.numbers[number]
}

// Stacked returns the kernel names of the holders that RemoveHolders is about.
func (h Host) Stacked(node Node) ([]string, error) {
	stack, err := h.stackOn([]Node{node})
	if err != nil {
		return nil, err
	}
	return stack.holders, nil
}

// removal returns the command that removes the holder.
func (h Host) removal(holder string, s *stack) ([]string, error) {
	slaves, err := files.Names(filepath.Join(h.sysDir(holder), "slaves"))
	if err != nil {
		return nil, fmt.Errorf("cannot be examined: %w", err)
	}
	for _, slave := range slaves {
		if !s.names[slave] {
			return nil, fmt.Errorf("also uses %s: remove it by hand", slave)
		}
	}
	// Multipath is the host's way to the disk, not something a tenant left.
	uuid, name := files.Text(h.sysDir(holder), "dm/uuid"), files.Text(h.sysDir(holder), "dm/name")
	switch {
	case name != "" && !strings.HasPrefix(uuid, "mpath-"):
		// By name, since a number is given out again at once. It retries because udev may be reading the device.
		return []string{"dmsetup", "remove", "--noudevsync", "--retry", "--", name}, nil
	case strings.HasPrefix(holder, "md"):
		return []string{"mdadm", "--stop", filepath.Join(h.Dev, holder)}, nil
	}
	return nil, errors.New("is of a kind that berth leaves alone: remove it by hand")
}

func (h Host) describe(holder string) string {
	if name := files.Text(h.sysDir(holder), "dm/name"); name != "" {
		return fmt.Sprintf("%s (%s)", holder, name)
	}
	return holder
}

// stack is some devices with their partitions and all that rests on them.
type stack struct {
	names   map[string]bool
	numbers map[Number]bool
	holders []string // each before those it rests on
	// loops have been detached, and stay for their holders.
	loops []string
}

func (h Host) stackOn(nodes []Node) (*stack, error) {
	s := &stack{names: map[string]bool{}, numbers: map[Number]bool{}}
	for _, node := range nodes {
		dir := h.sysDir(node.Name)
		seq := files.Text(dir, "diskseq") // a partition has none
		if files.Text(dir, "dev") != node.Number.String() || seq != "" && node.Seq != 0 && seq != fmt.Sprint(node.Seq) {
			return nil, fmt.Errorf("%s is %w", node.Path, ErrChanged)
		}
		if err := h.climb(s, node.Name); err != nil {
			return nil, fmt.Errorf("find what is stacked on %s: %w", node.Path, err)
		}
	}
	return s, h.climbLoops(s)
}

// climbLoops adds the lingering loop devices that have holders, and those.
func (h Host) climbLoops(s *stack) error {
	loops, err := h.loops()
	for _, loop := range loops {
		// Few have holders, and lingers may have to open the device.
		own, _ := files.Names(filepath.Join(h.sysDir(loop), "holders"))
		ofPartitions, _ := filepath.Glob(filepath.Join(h.sysDir(loop), loop+"p*", "holders", "*"))
		if len(own)+len(ofPartitions) > 0 && !s.names[loop] && h.lingers(loop, s) {
			s.loops, err = append(s.loops, loop), errors.Join(err, h.climb(s, loop))
		}
	}
	return err
}

func (h Host) climb(s *stack, name string) error {
	if s.names[name] {
		return nil
	}
	dir := h.sysDir(name)
	number, err := ParseNumber(files.Text(dir, "dev"))
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	s.names[name], s.numbers[number] = true, true
	entries, err := files.Names(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if strings.HasPrefix(entry, name) && files.Text(filepath.Join(dir, entry), "partition") != "" {
			if err := h.climb(s, entry); err != nil {
				return err
			}
		}
	}
	holders, err := files.Names(filepath.Join(dir, "holders"))
	if err != nil {
		return err
	}
	for _, holder := range holders {
		if err := h.climb(s, holder); err != nil {
			return err
		}
		if !slices.Contains(s.holders, holder) {
			s.holders = append(s.holders, holder)
		}
	}
	return nil
}

func (h Host) sysDir(name string) string { return filepath.Join(h.Sys, "class/block", name) }

// Package lvm2 is the one way to lvm2 and to device-mapper. It runs lvm by argv,
// under a deadline, on no devices but those that it is given, and reads JSON
// reports. It never decides what may be made or removed, never forces a command,
// and never writes under /etc/lvm.
package lvm2

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"berth.io/berth/internal/base/command"
)

// settings outrank the host's lvm.conf. lvm then needs no udev, dmeventd or
// lvmpolld, and a tenant's RAID signature at the end of a disk hides nothing. No group gets disks
// of two sector sizes, between which a move would change a volume's own.
//
// With --devices, lvm ignores the host's filters and its devices file. It still refuses a
// path that the host's multipathd claims, which is about to be replaced by its map.
const settings = `devices { scan=["/dev"] use_devicesfile=0 hints="none" obtain_device_list_from_udev=0 external_device_info_source="none"` +
	` md_component_detection=0 fw_raid_component_detection=0 scan_lvs=0 issue_discards=0 allow_mixed_block_sizes=0 }` +
	` activation { udev_sync=0 udev_rules=0 monitoring=0 retry_deactivation=1 } global { use_lvmpolld=0 notify_dbus=0 }` +
	` backup { backup=0 archive=0 } log { report_command_log=0 } report { compact_output=0 list_item_separator="," }`

// Tool runs lvm on a set of devices.
type Tool struct {
	// Devices are the only ones that lvm reads, as absolute paths.
	Devices []string
	// NoDriver changes metadata alone, for a kernel that has no device-mapper.
	NoDriver bool
	// Deadline is how long a command may take, not counting thin_check. The default is three minutes.
	Deadline time.Duration
}

var (
	validName = regexp.MustCompile(`^[a-zA-Z0-9+_][a-zA-Z0-9+_.-]{0,126}$`)
	validTag  = regexp.MustCompile(`^[a-zA-Z0-9+_][a-zA-Z0-9+_./=:#-]*$`)
	// A comma would split the list of devices, and a colon start a range of extents.
	validPath = regexp.MustCompile(`^/[^,:\s]+$`)
)

// invocation is an argv in the making. Its methods refuse text that lvm could take
// for an option, a tag or a list.
type invocation struct {
	args []string
	err  error
}

// newCommand starts with words that are all our own.
func newCommand(words ...string) *invocation { return &invocation{args: words} }

func (c *invocation) check(what string, valid *regexp.Regexp, text string) string {
	if !valid.MatchString(text) {
		c.err = errors.Join(c.err, fmt.Errorf("lvm does not take %q as %s", text, what))
	}
	return text
}

func (c *invocation) with(words ...string) *invocation {
	c.args = append(c.args, words...)
	return c
}

func (c *invocation) name(name string) *invocation { return c.with(c.check("a name", validName, name)) }

func (c *invocation) volume(group, name string) *invocation {
	return c.with(c.check("a name", validName, group) + "/" + c.check("a name", validName, name))
}

func (c *invocation) paths(paths ...string) *invocation {
	for _, path := range paths {
		c.with(c.check("a device", validPath, path))
	}
	return c
}

func (c *invocation) ranges(ranges []Range) *invocation {
	for _, r := range ranges {
		if path := c.check("a device", validPath, r.Path); r.Count == 0 {
			c.with(path)
		} else {
			c.with(fmt.Sprintf("%s:%d+%d", path, r.First, r.Count))
		}
	}
	return c
}

func (c *invocation) tags(option string, tags []string) *invocation {
	for _, tag := range tags {
		c.with(option, c.check("a tag", validTag, tag))
	}
	return c
}

func (c *invocation) bytes(option string, n int64) *invocation {
	return c.with(option, fmt.Sprint(n, "b"))
}

// change runs a command to its end, whatever becomes of the caller: one that is
// killed halfway can leave a device suspended. The metadata is durable when it returns.
func (t Tool) change(ctx context.Context, c *invocation) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if _, err := t.bounded(context.WithoutCancel(ctx), c); err != nil {
		return err
	}
	return t.flushMetadata()
}

// commit is change for a command that has no deadline, and ends with ctx.
func (t Tool) commit(ctx context.Context, c *invocation) error {
	if _, err := t.run(ctx, c); err != nil {
		return err
	}
	return t.flushMetadata()
}

func (t Tool) run(ctx context.Context, c *invocation) ([]byte, error) {
	if len(t.Devices) == 0 {
		return nil, errors.New("lvm was given no device")
	}
	for _, path := range t.Devices {
		c.check("a device", validPath, path)
	}
	if c.err != nil {
		return nil, c.err
	}
	common := []string{"--config", settings, "--devices", strings.Join(t.Devices, ",")}
	if t.NoDriver {
		common = append(common, "--driverloaded", "n")
	}
	out, err := command.Run(ctx, "lvm", slices.Concat(c.args[:1], common, c.args[1:])...)
	if err != nil {
		return out, failure{c.args[0], err}
	}
	return out, nil
}

// failure is an error of lvm on one line, without the warnings that it always prints.
type failure struct {
	command string
	cause   error
}

var noise = regexp.MustCompile(`(?m)(File descriptor \d+ .*leaked|WARNING: (This metadata update|Logical volume \S+ not zeroed|Activation disabled)).*$`)

func (f failure) Error() string {
	text := noise.ReplaceAllString(strings.TrimPrefix(f.cause.Error(), "lvm: "), "")
	return "lvm " + f.command + ": " + strings.Join(strings.Fields(text), " ")
}

func (f failure) Unwrap() error { return f.cause }

// lvm writes past the page cache, and never asks a drive to empty its own. Neither
// its metadata nor what pvmove has copied would be sure to outlast a power cut.

// flush makes what was written to the devices durable, and returns each one's error.
func flush(paths []string) []error {
	failures := make([]error, len(paths))
	var flushing sync.WaitGroup
	for i, path := range paths {
		flushing.Go(func() {
			device, err := os.Open(path)
			if err == nil {
				err = errors.Join(device.Sync(), device.Close())
			}
			failures[i] = err
		})
	}
	flushing.Wait()
	return failures
}

// flushMetadata needs only one disk to answer: each has a copy, and lvm goes by the newest.
func (t Tool) flushMetadata() error {
	if failures := flush(t.Devices); !slices.Contains(failures, nil) {
		return fmt.Errorf("make lvm's change durable: %w", errors.Join(failures...))
	}
	return nil
}

// flushOthers makes sure of what has been moved off a disk, which itself may be failing.
func (t Tool) flushOthers(path string) error {
	others := slices.DeleteFunc(slices.Clone(t.Devices), func(other string) bool { return other == path })
	if err := errors.Join(flush(others)...); err != nil {
		return fmt.Errorf("make what left %s durable: %w", path, err)
	}
	return nil
}

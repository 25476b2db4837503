package inventory

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/blockdev"
)

// edgeBytes is how much of each end of a blank disk is zeros.
const edgeBytes = 1 << 20

// inspect holds the disk exclusively while it looks, so that nobody can mount
// or assemble it halfway through.
func (inv *Inventory) inspect(ctx context.Context, d Disk) Verdict {
	if err := inv.Verify(d); err != nil {
		return failed(err)
	}
	// Whoever has it mounted would also fail the open, but only after its retries.
	if reason := inv.knownUse(d); reason != "" {
		return Verdict{Foreign, InUse, reason}
	}
	device, err := inv.open(d, blockdev.ReadOnly)
	if errors.Is(err, blockdev.ErrBusy) {
		return Verdict{Foreign, InUse, "it is in exclusive use, by a program or by a mount in another namespace"}
	}
	if err != nil {
		return failed(err)
	}
	defer device.Close()
	// These reads come first because wipefs takes an unreadable disk for a blank one.
	edge := min(edgeBytes, device.SizeBytes())
	head, headErr := device.IsZero(0, edge)
	tail, tailErr := device.IsZero(device.SizeBytes()-edge, edge)
	if err := errors.Join(headErr, tailErr); err != nil {
		return failed(err)
	}
	// Zeros at both ends are not enough: LUKS2 and VMFS keep headers further in.
	found, err := signatures(ctx, d.Path)
	at := int64(NoData)
	if err == nil && head && tail && len(found) == 0 {
		at, err = inv.sample(d)
	}
	if err == nil {
		err = inv.Verify(d)
	}
	if err != nil {
		return failed(err)
	}
	if len(found) > 0 {
		return Verdict{Foreign, Signature, "it holds " + describeSignatures(found)}
	}
	if verdict, settled := fromSysfs(inv.withCurrentStack(d)); settled {
		return verdict
	}
	switch {
	case !head:
		return unrecognized("its first MiB is not zeros")
	case !tail:
		return unrecognized("its last MiB is not zeros")
	case at != NoData:
		return unrecognized(fmt.Sprintf("it has data at byte %d", at))
	}
	return Verdict{State: Free, Reason: "it is blank and idle"}
}

func unrecognized(where string) Verdict {
	return Verdict{Foreign, UnrecognizedData, "it has no known signature, but " + where + " (wipe it, or set disks.allowUnrecognizedData)"}
}

// withCurrentStack adds what has appeared on the disk since it was scanned.
func (inv *Inventory) withCurrentStack(d Disk) Disk {
	r := inv.newReader()
	now, _ := r.device(d.Name)
	d.Holders, d.ReadOnly, d.Fault = now.Holders, now.ReadOnly, now.Fault
	entries, _ := files.Names(filepath.Join(r.class, d.Name))
	d.Partitions = slices.DeleteFunc(entries, func(entry string) bool { return !strings.HasPrefix(entry, d.Name) })
	return d
}

// knownUse names a pod that has the disk, or a mount or swap area on it that this namespace shows.
func (inv *Inventory) knownUse(d Disk) string {
	if reason := inv.tenant(d); reason != "" {
		return reason
	}
	return inv.readMounts().use(d)
}

// mounts is the filesystems and swap areas that this namespace shows.
type mounts struct {
	filesystems []*mountinfo.Info
	swaps       string
}

func (inv *Inventory) readMounts() mounts {
	table, _ := os.ReadFile(filepath.Join(inv.host.Proc, "self/mountinfo"))
	filesystems, _ := mountinfo.GetMountsFromReader(bytes.NewReader(table), nil)
	return mounts{filesystems, files.Text(inv.host.Proc, "swaps")}
}

func (all mounts) use(d Disk) string {
	for _, m := range all.filesystems {
		// btrfs reports a device number of its own, so the source counts as well.
		if d.Has(blockdev.Number{Major: uint32(m.Major), Minor: uint32(m.Minor)}) || slices.Contains(d.names(), m.Source) {
			return fmt.Sprintf("it is mounted at %s (%s)", m.Mountpoint, m.FSType)
		}
	}
	for line := range strings.Lines(all.swaps) {
		if fields := strings.Fields(line); len(fields) > 0 && slices.Contains(d.names(), fields[0]) {
			return "it is in use as swap"
		}
	}
	return ""
}

// signatures returns what wipefs finds, which is all that blkid does and also
// backup headers that have lost their primary.
func signatures(ctx context.Context, path string) ([]signature, error) {
	out, err := command.Run(ctx, "wipefs", "--no-act", "--json", "--output", "TYPE,USAGE,LABEL,UUID", "--", path)
	if err != nil {
		return nil, err
	}
	return parseSignatures(out)
}

type signature struct{ Type, Usage, Label, UUID string }

func parseSignatures(out []byte) ([]signature, error) {
	if len(bytes.TrimSpace(out)) == 0 { // older versions print nothing for none
		return nil, nil
	}
	var report struct{ Signatures *[]signature }
	if err := json.Unmarshal(out, &report); err != nil {
		return nil, fmt.Errorf("wipefs printed an unreadable report: %w", err)
	}
	if report.Signatures == nil {
		return nil, errors.New("wipefs printed a report without a list of signatures")
	}
	return *report.Signatures, nil
}

func describeSignatures(found []signature) string {
	var texts []string
	for _, s := range found {
		if text := s.String(); !slices.Contains(texts, text) {
			texts = append(texts, text)
		}
	}
	return strings.Join(texts, " and ")
}

func (s signature) String() string {
	var text string
	switch {
	case s.Type == "LVM2_member":
		text = "an LVM physical volume"
	case s.Type == "crypto_LUKS":
		text = "a LUKS encrypted volume"
	case s.Type == "swap":
		text = "a swap area"
	case s.Type == "gpt", s.Type == "PMBR":
		text = "a partition table (gpt)"
	case s.Usage == "partition-table", s.Usage == "partition table":
		text = "a partition table (" + s.Type + ")"
	case s.Usage == "filesystem":
		text = "a filesystem (" + s.Type + ")"
	case s.Usage == "raid":
		text = "a RAID member (" + s.Type + ")"
	default:
		text = "a signature (" + s.Type + ")"
	}
	if s.Label != "" {
		text += fmt.Sprintf(" labelled %q", s.Label)
	}
	return text
}

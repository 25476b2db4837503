// Package luks encrypts a block device with cryptsetup. A key only ever travels
// on that program's standard input. It never formats a device that has been used.
package luks

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model/placement"
)

var (
	// ErrWrongKey means that the key does not open the device.
	ErrWrongKey = errors.New("the passphrase is not the one that it was encrypted with")
	// ErrClosed means that the device has no plain view at present.
	ErrClosed = errors.New("locked")
)

const (
	// headersBytes covers both copies of a LUKS2 header.
	headersBytes = 32 << 10
	// unsealed stands in a header's subsystem field from Format until Seal.
	unsealed        = "berth-unfinished"
	subsystemOffset = 208
	// wrongKeyStatus is cryptsetup's.
	wrongKeyStatus = 2
)

// Key is a passphrase. It prints as nothing of the kind.
type Key string

func (Key) String() string { return "(secret)" }

// cryptsetup does not wait for udev, whose answer never reaches a container.
func cryptsetup(ctx context.Context, key Key, args ...string) error {
	_, err := command.Call{Input: []byte(key), Env: []string{"DM_DISABLE_UDEV=1"}}.Run(ctx, "cryptsetup", args...)
	return err
}

// Virgin says whether the device or file provably has never held a tenant's data.
func Virgin(path string) bool {
	headers, err := files.ReadAt(path, 0, headersBytes)
	return err == nil && (bytes.Count(headers, []byte{0}) == len(headers) || bytes.HasPrefix(headers[subsystemOffset:], []byte(unsealed+"\x00")))
}

// Clear makes the storage of a new volume Virgin.
func Clear(path string) error {
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.Write(make([]byte, headersBytes))
	return errors.Join(err, f.Sync(), f.Close())
}

// Format gives a Virgin device a header. It stays Virgin until Seal.
func Format(ctx context.Context, device blockdev.Node, key Key) error {
	if !Virgin(device.Path) {
		return fmt.Errorf("%s may hold data, and is not formatted", device.Path)
	}
	// The default of up to a gibibyte for each derivation would get an agent killed.
	return cryptsetup(ctx, key, "luksFormat", "--batch-mode", "--type", "luks2", "--cipher", "aes-xts-plain64", "--key-size", "512",
		"--pbkdf", "argon2id", "--pbkdf-memory", "32768", "--pbkdf-force-iterations", "4", "--subsystem", unsealed,
		"--offset", strconv.FormatInt(placement.LUKSHeaderBytes/512, 10), "--key-file", "-", device.Path)
}

// Seal marks a formatted device as one that may hold data.
func Seal(ctx context.Context, device blockdev.Node) error {
	return cryptsetup(ctx, "", "config", "--subsystem", "berth", device.Path)
}

// mapping is unique on the machine, since it holds its device open.
func mapping(device blockdev.Node) string {
	return fmt.Sprintf("berth-crypt-%d-%d", device.Number.Major, device.Number.Minor)
}

// Open returns the plain view of a device. It fails with ErrWrongKey, even if the view exists.
// A new view passes discards on if it is told to, which shows on the device which blocks are unused.
func Open(ctx context.Context, device blockdev.Node, key Key, discards bool) (blockdev.Node, error) {
	// With the volume key in the kernel's keyring, Resize would need the passphrase.
	args := []string{"open", "--type", "luks2", "--disable-keyring", "--key-file", "-", device.Path}
	if discards {
		args = append(args, "--allow-discards")
	}
	if _, err := Plain(device); err == nil {
		args = append(args, "--test-passphrase")
	} else {
		args = append(args, mapping(device))
	}
	if err := cryptsetup(ctx, key, args...); command.ExitStatus(err) == wrongKeyStatus {
		return blockdev.Node{}, ErrWrongKey
	} else if err != nil {
		return blockdev.Node{}, err
	}
	return Plain(device)
}

// Plain returns the plain view of a device, or ErrClosed.
func Plain(device blockdev.Node) (blockdev.Node, error) {
	holders, _ := filepath.Glob(filepath.Join("/sys/dev/block", device.Number.String(), "holders", "dm-*")) // The pattern is valid.
	for _, holder := range holders {
		if files.Text(holder, "dm", "name") == mapping(device) {
			return nodeOf(holder, mapping(device))
		}
	}
	return blockdev.Node{}, ErrClosed
}

func nodeOf(sysfs, name string) (node blockdev.Node, err error) {
	if node.Number, err = blockdev.ParseNumber(files.Text(sysfs, "dev")); err != nil {
		return node, err
	}
	node.Name = filepath.Base(sysfs)
	// A container's static /dev has only the node that cryptsetup made.
	for _, node.Path = range []string{filepath.Join("/dev", node.Name), filepath.Join("/dev/mapper", name)} {
		if number, _ := blockdev.NumberAt(node.Path); number == node.Number {
			return node, nil
		}
	}
	return node, fmt.Errorf("/dev has no node for %s", name)
}

// Resize makes the plain view as large as the device allows.
func Resize(ctx context.Context, device blockdev.Node) error {
	return cryptsetup(ctx, "", "resize", "--disable-keyring", mapping(device))
}

// Close removes the plain view, if there is one, and the kernel forgets the key.
func Close(ctx context.Context, device blockdev.Node) error {
	if _, err := Plain(device); errors.Is(err, ErrClosed) {
		return nil
	}
	return cryptsetup(ctx, "", "close", mapping(device))
}

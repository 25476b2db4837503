// Package udev keeps the host's udev from reading what tenants write. It installs berth's
// rule, and lists the whole disks that the rule is to cover. It writes nothing that
// outlasts a boot, and never waits for udev.
package udev

import (
	"bytes"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/blockdev"
)

// RunDir is udev's runtime directory, as the host sees it.
const RunDir = "/run/udev"

const ruleName = "09-berth.rules"

//go:embed 09-berth.rules
var rule []byte

// Daemon is the host's udev.
type Daemon struct {
	// Dir leads to its RunDir, and Sys to sysfs.
	Dir, Sys string
}

// Running says whether the host has udev.
func (d Daemon) Running() bool { return files.Exists(d.Dir, "control") }

// InstallRule puts this version's rule in the place of a package's, until the next boot.
// udev notices by itself. A file of the same name in /etc/udev/rules.d outranks both.
func (d Daemon) InstallRule() error {
	path := filepath.Join(d.Dir, "rules.d", ruleName)
	if old, _ := os.ReadFile(path); bytes.Equal(old, rule) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return durable.WriteFile(path, rule, 0o644)
}

// Hide has the rule cover these disks, and no longer any others that it did for
// the same owner. It needs sequence numbers, so before Linux 5.15 it covers none.
func (d Daemon) Hide(owner string, disks []blockdev.Node) error {
	dir, wanted, changed := filepath.Join(d.Dir, "berth"), map[string]bool{}, map[string]bool{}
	err := os.MkdirAll(dir, 0o755)
	for _, disk := range disks {
		key := key(fmt.Sprint(disk.Seq), filepath.Join(d.Sys, "class/block", disk.Name))
		if wanted[key] = true; disk.Seq != 0 && files.Text(dir, key) != owner {
			changed[key], err = true, errors.Join(err, os.WriteFile(filepath.Join(dir, key), []byte(owner), 0o644))
		}
	}
	listed, _ := files.Names(dir) // MkdirAll has reported it.
	for _, key := range listed {
		if !wanted[key] && files.Text(dir, key) == owner {
			changed[key], err = true, errors.Join(err, files.Remove(filepath.Join(dir, key)))
		}
	}
	if len(changed) > 0 {
		d.announce(changed)
	}
	return err
}

// key is what the rule looks for. A sequence number never comes to mean another
// disk. A partition has its disk's, of which the rest may be the host's.
func key(seq, sysfs string) string {
	if partition := files.Text(sysfs, "partition"); partition != "" {
		return seq + "." + partition
	}
	return seq
}

// announce has udev look again at the devices with those keys, and at their partitions.
func (d Daemon) announce(keys map[string]bool) {
	disks, _ := filepath.Glob(filepath.Join(d.Sys, "block/*")) // The patterns are valid.
	for _, disk := range disks {
		seq := files.Text(disk, "diskseq")
		partitions, _ := filepath.Glob(filepath.Join(disk, filepath.Base(disk)+"*"))
		for _, device := range append([]string{disk}, partitions...) {
			if keys[seq] || keys[key(seq, device)] {
				_ = os.WriteFile(filepath.Join(device, "uevent"), []byte("change"), 0) // It has just gone.
			}
		}
	}
}

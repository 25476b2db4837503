// Package kernellog finds failed disk requests in the kernel's log, the only
// place where Linux records them for every kind of disk. It never writes there.
package kernellog

import (
	"bytes"
	"errors"
	"io/fs"
	"regexp"
	"strconv"

	"golang.org/x/sys/unix"
)

// longestRecord is the kernel's limit, with space to spare.
const longestRecord = 16 << 10

// IOError is one request that a disk failed. The kernel leaves some out of a burst.
type IOError struct {
	// Device is a kernel name, such as "sda", and for a path of a multipath NVMe disk that disk's. It may be another disk's by now.
	Device string
	// Text is such as "critical medium error, dev sda, sector 2048".
	Text string
	// Sequence numbers the log's records, from the boot.
	Sequence uint64
}

// failure matches a record of the block layer. A priority above 7 is that of a
// program, which could write anything. Discards, and errors that mean "full" or
// "not supported", say nothing of a disk's health.
var failure = regexp.MustCompile(`^[0-7],[^;]*;(?:blk_update_request: )?` +
	`((?:I/O|timeout|protection|critical medium|critical target) error, dev ([\w!-]{1,32}), sector \d{1,20}) op 0x[0-2]:`)

// nvmePath matches nvme0c1n2, the hidden path to the disk nvme0n2 through controller 1. The kernel
// retries on another path without a word if only the path has failed, so what it logs is the disk's.
var nvmePath = regexp.MustCompile(`^(nvme\d+)c\d+(n\d+)$`)

func parse(record []byte) (IOError, bool) {
	match := failure.FindSubmatch(record)
	if match == nil {
		return IOError{}, false
	}
	return IOError{Device: nvmePath.ReplaceAllString(string(match[2]), "$1$2"), Text: string(match[1]), Sequence: sequenceOf(record)}, true
}

func sequenceOf(record []byte) uint64 {
	_, rest, _ := bytes.Cut(record, []byte(","))
	field, _, _ := bytes.Cut(rest, []byte(","))
	sequence, _ := strconv.ParseUint(string(field), 10, 64) // The kernel writes this part.
	return sequence
}

// Reader follows the log from the oldest record that the kernel still has.
type Reader struct {
	fd     int
	path   string
	record []byte
	next   uint64
}

// Open opens the log at path, which is /dev/kmsg. That usually takes CAP_SYSLOG.
func Open(path string) (*Reader, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return &Reader{fd: fd, path: path, record: make([]byte, longestRecord)}, nil
}

// Next returns the sequence number after that of the last record that Drain has read.
func (r *Reader) Next() uint64 { return r.next }

// Drain returns the failures that were logged since the last call, and waits for none.
func (r *Reader) Drain() (failures []IOError, _ error) {
	for {
		switch n, err := unix.Read(r.fd, r.record); {
		case errors.Is(err, unix.EINTR), errors.Is(err, unix.EPIPE): // EPIPE says that some were overwritten.
		case errors.Is(err, unix.EAGAIN), n == 0:
			return failures, nil
		case err != nil:
			return failures, &fs.PathError{Op: "read", Path: r.path, Err: err}
		default:
			r.next = sequenceOf(r.record[:n]) + 1
			if f, ok := parse(r.record[:n]); ok {
				failures = append(failures, f)
			}
		}
	}
}

// Close closes the log.
func (r *Reader) Close() error { return unix.Close(r.fd) }

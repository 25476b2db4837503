// Package kernellog finds failed disk requests in the kernel's log, the only
// place where Linux records them for every kind of disk. It never writes there.
package kernellog

import (
	"errors"
	"io"
	"io/fs"
	"regexp"

	"golang.org/x/sys/unix"
)

// longestRecord is the kernel's limit, with room to spare.
const longestRecord = 16 << 10

// IOError is one request that a disk failed. The kernel leaves some out of a burst.
type IOError struct {
	// Device is a kernel name, such as "sda". It may be another disk's by now.
	Device string
	// Text is such as "critical medium error, dev sda, sector 2048".
	Text string
}

// failure matches a record of the block layer. A priority above 7 is that of a
// program, which could write anything. Discards, and errors that mean "full" or
// "not supported", say nothing of a disk's health.
var failure = regexp.MustCompile(`^[0-7],[^;]*;(?:blk_update_request: )?` +
	`((?:I/O|timeout|protection|critical medium|critical target) error, dev ([\w!-]{1,32}), sector \d{1,20}) op 0x[0-2]:`)

func parse(record []byte) (IOError, bool) {
	match := failure.FindSubmatch(record)
	if match == nil {
		return IOError{}, false
	}
	return IOError{Device: string(match[2]), Text: string(match[1])}, true
}

// Reader follows the log from the moment that it is opened.
type Reader struct {
	fd     int
	path   string
	record []byte
}

// Open opens the log at path, which is /dev/kmsg. That usually takes CAP_SYSLOG.
func Open(path string) (*Reader, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	if _, err := unix.Seek(fd, 0, io.SeekEnd); err != nil {
		return nil, errors.Join(&fs.PathError{Op: "seek", Path: path, Err: err}, unix.Close(fd))
	}
	return &Reader{fd, path, make([]byte, longestRecord)}, nil
}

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
			if f, ok := parse(r.record[:n]); ok {
				failures = append(failures, f)
			}
		}
	}
}

// Close closes the log.
func (r *Reader) Close() error { return unix.Close(r.fd) }

// Package boltfile reads a bbolt file that may be damaged, or in use. It takes no
// lock, never writes to the file, and knows nothing of what the records mean.
package boltfile

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"runtime/debug"

	"go.etcd.io/bbolt"
	"golang.org/x/sys/unix"
)

// ContentError means that the file could be read, and that its content was refused.
type ContentError struct{ Err error }

func (e *ContentError) Error() string { return e.Err.Error() }
func (e *ContentError) Unwrap() error { return e.Err }

// View calls load with the file's last commit, once its pages have proved sound.
// Damage, and any error of load, is a *ContentError. bbolt has no checksum over
// keys and values, so load must verify those.
func View(path string, load func(*bbolt.Tx) error) error {
	image, err := steadyImage(path)
	if err != nil {
		return err
	}
	if err := walk(image, func(string, []byte, []byte) {}); err != nil {
		return &ContentError{err}
	}
	fd, err := unix.MemfdCreate("bbolt", unix.MFD_CLOEXEC)
	if err != nil {
		return fmt.Errorf("copy %s: %w", path, err)
	}
	private := os.NewFile(uintptr(fd), path)
	defer private.Close()
	if _, err := private.Write(image); err != nil {
		return err
	}
	if err := view(private, load); err != nil {
		return &ContentError{err}
	}
	return nil
}

// Salvage returns the records that can still be reached in a damaged file, by
// bucket and key. Any of them may be garbled, or a commit out of date.
func Salvage(path string) (map[string]map[string][]byte, error) {
	image, err := steadyImage(path)
	if err != nil {
		return nil, err
	}
	buckets := map[string]map[string][]byte{}
	_ = walk(image, func(bucket string, key, value []byte) { // Damage is expected.
		if buckets[bucket] == nil {
			buckets[bucket] = map[string][]byte{}
		}
		buckets[bucket][string(key)] = value
	})
	return buckets, nil
}

// steadyImage reads until two readings agree, since a commit may tear one.
func steadyImage(path string) ([]byte, error) {
	const attempts = 1000
	last, err := os.ReadFile(path)
	for range attempts {
		if err != nil {
			return nil, err
		}
		var image []byte
		if image, err = os.ReadFile(path); err == nil && bytes.Equal(image, last) {
			return image, nil
		}
		last = image
	}
	return nil, fmt.Errorf("%s keeps changing: try again", path)
}

// view turns bbolt's panics and memory faults into errors.
func view(file *os.File, load func(*bbolt.Tx) error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("its pages are damaged (%v)", cause)
		}
	}()
	db, err := bbolt.Open(file.Name(), 0, &bbolt.Options{
		ReadOnly:        true,
		PreLoadFreelist: true,
		OpenFile:        func(string, int, os.FileMode) (*os.File, error) { return file, nil },
	})
	if err != nil {
		return err
	}
	defer db.Close()
	return db.View(func(tx *bbolt.Tx) (err error) {
		if err = load(tx); err != nil {
			return err
		}
		for problem := range tx.Check() {
			err = errors.New("its pages are damaged: " + problem.Error())
		}
		return err
	})
}

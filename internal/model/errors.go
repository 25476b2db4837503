package model

import (
	"errors"
)

var (
	// ErrInvalid means that a request is malformed, so repeating it cannot help.
	ErrInvalid = errors.New("invalid")
	// ErrNotFound means that there is no such volume ready, or no such job.
	ErrNotFound = errors.New("not found")
	// ErrConflict means that a volume of that name exists, and is not what was asked for.
	ErrConflict = errors.New("already exists")
	// ErrOutOfRange means that a volume cannot have the size that was asked for.
	ErrOutOfRange = errors.New("cannot have that size")
	// ErrInUse means that a volume or disk is mounted, attached, open or held.
	ErrInUse = errors.New("in use")
	// ErrMissing means that a volume's file or disk is not there. It is never made again.
	ErrMissing = errors.New("missing")
	// ErrDetached means that a volume has no block device at present.
	ErrDetached = errors.New("not staged")
	// ErrUnavailable means that a disk is not the Pool's to give through that door.
	ErrUnavailable = errors.New("not available")
	// ErrWiping means that a disk is still being wiped.
	ErrWiping = errors.New("still being wiped")
	// ErrReading means that a disk is still being read in full, which comes before its first raw use.
	ErrReading = errors.New("still being read in full, to prove that it is blank")
	// ErrCancelled means that an operator has cancelled the job that was to do it.
	ErrCancelled = errors.New("cancelled")
	// ErrRefused means that a drain cannot be done as things are, and changed nothing.
	ErrRefused = errors.New("cannot be drained")
)

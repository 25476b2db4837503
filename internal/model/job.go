package model

import (
	"time"
)

// JobKind is what a job does.
type JobKind string

// The kinds of job.
const (
	// JobSnapshot, JobClone and JobRestore copy a volume, a snapshot or a backup.
	JobSnapshot JobKind = "Snapshot"
	JobClone    JobKind = "Clone"
	JobRestore  JobKind = "Restore"
	// JobBackup stores a snapshot of a pod's claims in a repository.
	JobBackup JobKind = "Backup"
	// JobMove copies a volume to another pool or node, and JobSend to a new claim on another node.
	JobMove JobKind = "Move"
	JobSend JobKind = "Send"
	// JobRefresh brings the standbys of a pod's volumes up to date.
	JobRefresh JobKind = "Refresh"
	// JobRollback overwrites a volume with one of its snapshots.
	JobRollback JobKind = "Rollback"
	// JobExport writes a volume to a stream.
	JobExport JobKind = "Export"
	// JobVerify compares what a move has left behind with what it copied, and then erases it.
	JobVerify JobKind = "Verify"
	// JobWipe zeroes a whole disk.
	JobWipe JobKind = "Wipe"
	// JobDrain moves volumes off the disks that are leaving a volume group.
	JobDrain JobKind = "Drain"
	// JobZero zeroes the extents of a volume group's deleted volumes.
	JobZero JobKind = "Zero"
	// JobRead reads a new disk in full, to prove that it is blank.
	JobRead JobKind = "Read"
)

// JobState is what a job is doing now.
type JobState string

// The states of a job. One that has ended is not listed.
const (
	// JobQueued has yet to begin: it waits for others of its kind, or for its source.
	JobQueued  JobState = "Queued"
	JobRunning JobState = "Running"
	// JobRetrying has failed for the Reason, and tries again by itself.
	JobRetrying JobState = "Retrying"
)

// Job is work that takes time in proportion to a volume or a disk.
type Job struct {
	// ID is a DNS label. The same work has the same ID after a restart.
	ID   string  `json:"id"`
	Kind JobKind `json:"kind"`
	Node string  `json:"node,omitempty"`
	// Subject is what it works on, such as "claim default/data" or "disk wwid:naa.5".
	Subject string    `json:"subject"`
	State   JobState  `json:"state"`
	Reason  string    `json:"reason,omitempty"`
	Started time.Time `json:"started"`
	// TotalBytes is zero while it is unknown.
	DoneBytes  int64 `json:"doneBytes"`
	TotalBytes int64 `json:"totalBytes"`
	// BytesPerSecond is its recent rate, or zero.
	BytesPerSecond int64 `json:"bytesPerSecond"`
	Cancellable    bool  `json:"cancellable"`
}

// TimeLeft estimates how long the job has to go at its recent rate, or returns zero if it has none.
func (j Job) TimeLeft() time.Duration {
	if j.BytesPerSecond == 0 || j.DoneBytes >= j.TotalBytes {
		return 0
	}
	return time.Duration((j.TotalBytes-j.DoneBytes)/j.BytesPerSecond+1) * time.Second
}

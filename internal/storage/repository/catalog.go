package repository

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"berth.io/berth/internal/host/restic"
)

// The tags of restic's snapshots. All have idTag, a claim's has volumeTag, and a record's the others.
const (
	idTag     = "backup"
	volumeTag = "volume"
	nameTag   = "name"
	policyTag = "policy"
	claimsTag = "claims"
)

func tag(key, value string) string { return key + "=" + value }

func tagOf(s restic.Snapshot, key string) string {
	for _, t := range s.Tags {
		if value, found := strings.CutPrefix(t, tag(key, "")); found {
			return value
		}
	}
	return ""
}

// Backup is one that a repository lists.
type Backup struct {
	Namespace string    `json:"namespace"`
	Name      string    `json:"name"`
	ID        string    `json:"id"`
	Policy    string    `json:"policy"`
	Time      time.Time `json:"time"`
	Claims    []Part    `json:"claims"`

	// record is the snapshot that has its Record, and wanted how many claims that has.
	record string
	wanted int
}

// Part is one claim of a Backup.
type Part struct {
	Name   string `json:"name"`
	Volume string `json:"volume"`
	// Snapshot is restic's ID for it.
	Snapshot string `json:"snapshot"`
	// SizeBytes is that of its files or its image, and AddedBytes what the repository grew by.
	SizeBytes  int64 `json:"sizeBytes"`
	AddedBytes int64 `json:"addedBytes"`
}

func (b Backup) whole() bool { return b.record != "" && len(b.Claims) == b.wanted }

func (r Repository) snapshots(ctx context.Context) (snapshots []restic.Snapshot, _ error) {
	err := r.watch(ctx, func(ctx context.Context, _ func()) (err error) {
		snapshots, err = r.Snapshots(ctx)
		return err
	})
	return snapshots, err
}

// all returns the backups, whole or not, the oldest first. It leaves out snapshots that are not berth's.
func (r Repository) all(ctx context.Context) ([]Backup, error) {
	snapshots, err := r.snapshots(ctx)
	byID := map[string]Backup{}
	for _, s := range snapshots {
		b := byID[tagOf(s, idTag)]
		if b.Namespace, b.ID, b.Time = r.Namespace, tagOf(s, idTag), s.Time.UTC(); b.ID == "" {
			continue
		}
		if volume := tagOf(s, volumeTag); volume != "" {
			b.Claims = append(b.Claims, Part{s.Hostname, volume, s.ID, s.Summary.ReadBytes, s.Summary.AddedBytes})
			slices.SortFunc(b.Claims, func(a, b Part) int { return cmp.Compare(a.Name, b.Name) })
		} else {
			b.record, b.Name, b.Policy = s.ID, tagOf(s, nameTag), tagOf(s, policyTag)
			b.wanted, _ = strconv.Atoi(tagOf(s, claimsTag)) // It is then not whole.
		}
		byID[b.ID] = b
	}
	return slices.SortedFunc(maps.Values(byID), func(a, b Backup) int { return cmp.Or(a.Time.Compare(b.Time), cmp.Compare(a.Name, b.Name)) }), err
}

// List returns the backups that are whole, the oldest first. With an error, there may be others.
func (r Repository) List(ctx context.Context) ([]Backup, error) {
	backups, err := r.all(ctx)
	return slices.DeleteFunc(backups, func(b Backup) bool { return !b.whole() }), err
}

// Expire removes those of the backups with these IDs whose every volume has a later one that stays, and fails if
// that leaves any. It also removes what is left of backups that were cut short a day before such a one.
func (r Repository) Expire(ctx context.Context, ids []string) error {
	backups, err := r.all(ctx)
	if err != nil {
		return err
	}
	newest := map[string]time.Time{}
	for _, b := range backups {
		for _, c := range b.Claims {
			if b.whole() && !slices.Contains(ids, b.ID) {
				newest[c.Volume] = b.Time
			}
		}
	}
	var gone []Backup
	for _, b := range backups {
		replaced := func(margin time.Duration) bool {
			return !slices.ContainsFunc(b.Claims, func(c Part) bool { return newest[c.Volume].Before(b.Time.Add(margin)) })
		}
		switch asked := slices.Contains(ids, b.ID); {
		// One that another policy is still storing is not whole either.
		case asked && replaced(0), !b.whole() && replaced(24*time.Hour):
			gone = append(gone, b)
		case asked:
			err = errors.Join(err, fmt.Errorf("backup %s is kept, since the repository has no later one of its claims", b.ID))
		}
	}
	return errors.Join(err, r.Remove(ctx, gone...))
}

// Remove erases listed backups, and frees what only they needed.
func (r Repository) Remove(ctx context.Context, backups ...Backup) error {
	var snapshots []string
	for _, b := range backups {
		if b.record != "" {
			snapshots = append(snapshots, b.record)
		}
		for _, c := range b.Claims {
			snapshots = append(snapshots, c.Snapshot)
		}
	}
	if len(snapshots) == 0 {
		return nil
	}
	_, err := r.run(ctx, append([]string{"forget", "--prune"}, snapshots...)...)
	return err
}

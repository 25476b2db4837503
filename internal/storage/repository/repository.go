// Package repository keeps berth's backups in restic's repositories: one for each namespace, and an index of those.
//
// A backup is one of restic's snapshots for each claim, and then one more with its record. It is
// whole only with all of them, so one that was cut short is never listed or restored.
package repository

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/restic"
	"berth.io/berth/internal/model/backup"
)

// The paths in restic's snapshots.
const (
	FilesPath  = "/volume"
	imagePath  = "/volume.img"
	recordPath = "/backup.json"
)

const recordVersion = 1

// Record describes a backup.
type Record struct {
	Version   int                    `json:"version"`
	ID        string                 `json:"id"`
	Name      string                 `json:"name"`
	Namespace string                 `json:"namespace"`
	Policy    string                 `json:"policy"`
	Time      time.Time              `json:"time"`
	Claims    []v1alpha1.BackupClaim `json:"claims"`
}

// Repository is a namespace's.
type Repository struct {
	restic.Repository
	// Patience is how long it has to answer at all. restic alone would try for 15 minutes.
	Patience time.Duration
}

// New returns the repository that an access opens.
func New(program restic.Program, access backup.Access) Repository {
	return Repository{restic.Repository{Program: program, Access: access}, time.Minute}
}

func (r Repository) index() Repository {
	r.Access = r.Index()
	return r
}

func (r Repository) run(ctx context.Context, args ...string) ([]byte, error) {
	return r.Run(ctx, restic.Call{Args: args})
}

// Reach fails unless the repository answers, and its password opens it. It may fail with restic.ErrNoRepository.
func (r Repository) Reach(ctx context.Context) error {
	limited, cancel := context.WithTimeout(ctx, r.Patience)
	defer cancel()
	_, err := r.run(limited, "cat", "config", "--no-lock")
	if err != nil && limited.Err() != nil && ctx.Err() == nil {
		return fmt.Errorf("the repository cannot be reached: %v", err) //nolint:errorlint // The caller's own time has not run out.
	}
	return err
}

// watch ends do if the repository cannot be reached. It tries that only if do stays silent for a while, since each run of restic costs a second.
func (r Repository) watch(ctx context.Context, do func(ctx context.Context, heard func()) error) error {
	watched, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	silence, heard := context.WithCancel(watched)
	stop := async.Start(silence, func(silence context.Context) {
		if async.Sleep(silence, r.Patience/6) == nil {
			if err := r.Reach(silence); silence.Err() == nil && err != nil {
				fail(err)
			}
		}
	})
	err := do(watched, heard)
	if heard(); err != nil && ctx.Err() == nil {
		err = cmp.Or(context.Cause(watched), err)
	}
	stop()
	return err
}

// stream is Run for a call that has an Output.
func (r Repository) stream(ctx context.Context, call restic.Call) error {
	return r.watch(ctx, func(ctx context.Context, heard func()) error {
		call.Output = listener{call.Output, heard}
		_, err := r.Run(ctx, call)
		return err
	})
}

type listener struct {
	io.Writer
	heard func()
}

func (l listener) Write(p []byte) (int, error) {
	l.heard()
	return l.Writer.Write(p)
}

// Gone explains restic.ErrNoRepository for one that has had backups, and returns any other error as it is.
func Gone(err error) error {
	if errors.Is(err, restic.ErrNoRepository) {
		return fmt.Errorf("%w, though there have been backups; put it back, or delete their Backup objects to start afresh", err)
	}
	return err
}

// Prepare makes the repository and the index, and lists the one in the other. It makes neither again if it is known to have existed.
func (r Repository) Prepare(ctx context.Context, existed, indexExisted bool) error {
	missing := r.Reach(ctx)
	if existed && (indexExisted || missing != nil) || missing != nil && !errors.Is(missing, restic.ErrNoRepository) {
		return Gone(missing)
	}
	// The index comes first, so that no repository is ever missing from it, or has another password.
	index := r.index()
	err := index.Reach(ctx)
	if errors.Is(err, restic.ErrNoRepository) && !indexExisted {
		err = index.create(ctx)
	}
	if err == nil {
		_, err = index.Run(ctx, restic.Call{Args: []string{"backup", "--stdin", "--host=" + r.Namespace}, Input: []byte(r.Namespace)})
	}
	if err != nil || missing == nil {
		return Gone(err)
	}
	return r.create(ctx)
}

// create must not run beside another on the same repository, of which only one's keys would stay.
// It is not interrupted, since restic makes no repository where there is half of one.
func (r Repository) create(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), r.Patience)
	defer cancel()
	_, err := r.run(ctx, "init")
	return err
}

// Namespaces returns those that have a repository, sorted.
func (r Repository) Namespaces(ctx context.Context) (names []string, _ error) {
	snapshots, err := r.index().snapshots(ctx)
	for _, s := range snapshots {
		names = append(names, s.Hostname)
	}
	slices.Sort(names)
	return slices.Compact(names), err
}

// store returns the snapshot that it has made. Its host is the claim, whose last snapshot says which files need not be read.
func (r Repository) store(ctx context.Context, record Record, host string, call restic.Call, progress func(done, total int64), tags ...string) (restic.Summary, error) {
	events := &restic.Events{Progress: progress}
	// restic reads the time in its own zone, which in a jail is UTC.
	call.Args, call.Output = append([]string{"backup", "--json", "--host=" + host, "--time=" + record.Time.UTC().Format(time.DateTime), "--tag=" + tag(idTag, record.ID)}, call.Args...), events
	for _, t := range tags {
		call.Args = append(call.Args, "--tag="+t)
	}
	err := r.stream(ctx, call)
	if err == nil && events.Summary.SnapshotID == "" {
		err = errors.New("restic has made no snapshot")
	}
	return events.Summary, err
}

// StoreFiles stores one of a backup's claims, which mount shows at a directory.
func (r Repository) StoreFiles(ctx context.Context, record Record, c *v1alpha1.BackupClaim, mount func(target string) error, progress func(done, total int64)) error {
	summary, err := r.store(ctx, record, c.Name, restic.Call{Args: []string{FilesPath}, Mount: atFiles(mount)}, progress, tag(volumeTag, c.Volume))
	c.Snapshot, c.AddedBytes = summary.SnapshotID, summary.AddedBytes
	return err
}

func atFiles(mount func(target string) error) func(root string) error {
	return func(root string) error {
		target := filepath.Join(root, FilesPath)
		if err := os.Mkdir(target, 0o700); err != nil {
			return err
		}
		return mount(target)
	}
}

// StoreImage stores a claim that is raw or encrypted. restic reads the device itself, since it would take a pipe that broke for the end.
func (r Repository) StoreImage(ctx context.Context, record Record, c *v1alpha1.BackupClaim, device *os.File, progress func(done, total int64)) error {
	call := restic.Call{Args: []string{"--stdin", "--stdin-filename=" + path.Base(imagePath)}, InputFile: device}
	summary, err := r.store(ctx, record, c.Name, call, func(done, _ int64) { progress(done, c.SizeBytes) }, tag(volumeTag, c.Volume))
	if c.Snapshot, c.AddedBytes = summary.SnapshotID, summary.AddedBytes; err == nil && summary.ReadBytes < c.SizeBytes {
		err = fmt.Errorf("restic has read %d of its %d bytes", summary.ReadBytes, c.SizeBytes)
	}
	return err
}

// Commit makes a backup whole, once all its claims are stored.
func (r Repository) Commit(ctx context.Context, record Record) error {
	record.Version = recordVersion
	text, err := json.MarshalIndent(record, "", "  ")
	if err != nil {
		return err
	}
	failpoint.BackupStored.Reach()
	_, err = r.store(ctx, record, "berth", restic.Call{Args: []string{"--stdin", "--stdin-filename=" + path.Base(recordPath)}, Input: text}, nil,
		tag(nameTag, record.Name), tag(policyTag, record.Policy), tag(claimsTag, strconv.Itoa(len(record.Claims))))
	return err
}

// Find returns the record of a backup that is whole.
func (r Repository) Find(ctx context.Context, id string) (record Record, _ error) {
	backups, err := r.List(ctx)
	i := slices.IndexFunc(backups, func(b Backup) bool { return b.ID == id })
	if i < 0 {
		return record, cmp.Or(err, fmt.Errorf("%s has no backup %s", r.Location(), id))
	}
	return r.Record(ctx, backups[i])
}

// Record reads a listed backup's record.
func (r Repository) Record(ctx context.Context, b Backup) (record Record, _ error) {
	text, err := r.run(ctx, "dump", "--no-lock", b.record, recordPath)
	if err != nil {
		return record, err
	}
	if err := json.Unmarshal(text, &record); err != nil || record.Version != recordVersion {
		return record, fmt.Errorf("the record of backup %s is unreadable, or a later berth has written it", b.ID)
	}
	// restic gives a snapshot another ID when it is tagged, repaired or copied.
	for i, c := range record.Claims {
		part := slices.IndexFunc(b.Claims, func(p Part) bool { return p.Name == c.Name })
		if part < 0 {
			return record, fmt.Errorf("backup %s lacks claim %q", b.ID, c.Name)
		}
		record.Claims[i].Snapshot = b.Claims[part].Snapshot
	}
	return record, nil
}

// RestoreFiles fills what mount shows at a directory, and reads it back. It then calls finish with that directory, where it is still mounted.
func (r Repository) RestoreFiles(ctx context.Context, c v1alpha1.BackupClaim, mount, finish func(target string) error, progress func(done, total int64)) error {
	return r.stream(ctx, restic.Call{
		Args: []string{"restore", "--json", "--sparse", "--verify", "--target=/", "--", c.Snapshot}, Output: &restic.Events{Progress: progress},
		Mount: atFiles(mount), Then: func() error { return finish(FilesPath) },
	})
}

// Dump writes a file of a stored claim, or a directory as a tar archive. With no name, it writes a raw or encrypted claim's image.
func (r Repository) Dump(ctx context.Context, snapshot, name string, to io.Writer) error {
	if name == "" {
		name = imagePath
	} else {
		name = path.Join(FilesPath, path.Clean("/"+name))
	}
	return r.stream(ctx, restic.Call{Args: []string{"dump", "--", snapshot, name}, Output: to})
}

// Verify reads all that the repository has.
func (r Repository) Verify(ctx context.Context) error {
	if err := r.Reach(ctx); err != nil {
		return err
	}
	_, err := r.run(ctx, "check", "--read-data")
	return err
}

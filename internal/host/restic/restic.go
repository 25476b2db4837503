// Package restic runs the restic program on one repository. It passes on no variable
// or option but its own, and does not know what berth keeps there.
package restic

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/version"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/host/jail"
	"berth.io/berth/internal/host/machine"
	"berth.io/berth/internal/model/backup"
)

// restic's exit statuses.
const (
	exitNoRepository  = 10
	exitLocked        = 11
	exitWrongPassword = 12
)

const (
	// lockPatience is how long a command waits for another's lock. One that was left by a crash expires after 30 minutes.
	lockPatience = time.Hour
	lockPause    = 5 * time.Second
	// unlockGrace is how long restic gets to remove its lock, once it is interrupted.
	unlockGrace = 5 * time.Second
	// quotedLines is how much of restic's complaints an error has.
	quotedLines = 3
)

// ErrNoRepository means that there is none at that address.
var ErrNoRepository = errors.New("there is no repository")

// Find returns the path and the version of a restic that will do.
func Find(ctx context.Context) (path, release string, err error) {
	if path, err = command.Find("restic"); err != nil {
		return "", "", errors.New("restic is not on the PATH of this berth; install version 0.17 or later")
	}
	text, err := command.Run(ctx, path, "version")
	if err != nil {
		return "", "", err
	}
	release = regexp.MustCompile(`\d+\.\d+\.\d+`).FindString(string(text))
	if v, err := version.ParseGeneric(release); err != nil || v.LessThan(version.MajorMinor(0, 17)) {
		return "", "", fmt.Errorf("%s is version %q; install 0.17 or later", path, release)
	}
	return path, release, nil
}

// Program is how restic is run.
type Program struct {
	Path string
	// Cache, if set, is a directory for its cache. It then runs in a jail, which needs root.
	Cache string
}

// Repository is one of restic's.
type Repository struct {
	Program
	backup.Access
}

// Call is one command.
type Call struct {
	Args []string
	// Mount is jail.Jail's, and Then follows the command there if that has succeeded.
	Mount func(root string) error
	Then  func() error
	// Input or InputFile is its standard input. Output gets its standard output, which Run then does not return.
	Input     []byte
	InputFile *os.File
	Output    io.Writer
	// Warnings is command.Call's.
	Warnings *string
}

// Run returns the command's output, also when it fails. It waits while another has the repository locked.
func (r Repository) Run(ctx context.Context, c Call) ([]byte, error) {
	for deadline, first := time.Now().Add(lockPatience), true; ; first = false {
		output, err := r.runOnce(ctx, c)
		if command.ExitStatus(err) != exitLocked || time.Now().After(deadline) {
			return output, r.explain(err)
		}
		// This removes only the locks that have expired, or whose process on this machine has ended.
		if _, err := r.runOnce(ctx, Call{Args: []string{"unlock"}}); err != nil {
			return nil, r.explain(err)
		}
		if !first && async.Sleep(ctx, lockPause) != nil {
			return nil, ctx.Err()
		}
	}
}

func (r Repository) runOnce(ctx context.Context, c Call) (output []byte, err error) {
	if r.Cache == "" {
		return r.start(ctx, c, r.Path, os.TempDir(), r.address(r.Address), "--no-cache")
	}
	if err := os.MkdirAll(r.Cache, 0o700); err != nil {
		return nil, err
	}
	j := jail.Jail{Hostname: hostname(), Mount: c.Mount, Binds: append(jail.System(), jail.Bind{From: r.Path, To: "/restic"}, jail.Bind{From: r.Cache, To: "/cache", Writable: true})}
	address := r.address(r.Address)
	if r.Backend == backup.Directory {
		// An empty directory is no repository to restic. The one above is not made, since it may be a mount point's child.
		if err := os.Mkdir(address, 0o700); err != nil && !errors.Is(err, os.ErrExist) {
			return nil, fmt.Errorf("the repository's directory must exist on the node: %w", err)
		}
		j.Binds, address = append(j.Binds, jail.Bind{From: address, To: "/repository", Writable: true}), "/repository"
	}
	err = j.Run(func() (err error) {
		if output, err = r.start(ctx, c, "/restic", "/", address, "--cache-dir=/cache", "--cleanup-cache"); err == nil && c.Then != nil {
			err = c.Then()
		}
		return err
	})
	return output, err
}

// hostname is equal only among processes that see each other. restic takes a lock for stale
// if it has its own host's name and no such process, and machines can have one name.
func hostname() string {
	processes, _ := os.Readlink("/proc/self/ns/pid") // The boot alone then tells machines apart.
	return fmt.Sprintf("berth-%.6x", sha256.Sum256([]byte(machine.BootID()+processes)))
}

// address returns the repository as restic writes it, in which an SFTP path is relative unless it has two slashes.
func (r Repository) address(base string) string {
	if u, err := url.Parse(base); err == nil && r.Backend == backup.SFTP {
		base = "sftp://" + u.User.Username() + "@" + u.Host + "/" + u.EscapedPath()
	}
	return base + "/" + r.Namespace
}

func (r Repository) start(ctx context.Context, c Call, program, temporary, address string, options ...string) ([]byte, error) {
	home, err := os.MkdirTemp(temporary, "berth-restic-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(home)
	env := []string{
		"PATH=/usr/local/bin:/usr/bin:/bin", "HOME=" + home, "TMPDIR=" + home, "RESTIC_REPOSITORY=" + address, "RESTIC_PASSWORD=" + r.Password, "RESTIC_PROGRESS_FPS=1",
		// Each snapshot has another device number, which would otherwise make all directories new.
		"RESTIC_FEATURES=device-id-for-hardlinks",
	}
	for key, value := range r.Credentials {
		if strings.HasPrefix(key, "AWS_") {
			env = append(env, key+"="+value)
		} else if err := os.WriteFile(filepath.Join(home, key), []byte(value+"\n"), 0o600); err != nil {
			return nil, err
		}
	}
	if r.Credentials[backup.AuthorityKey] != "" {
		options = append(options, "--cacert="+filepath.Join(home, backup.AuthorityKey))
	}
	if r.Backend == backup.SFTP {
		options = append(options, fmt.Sprintf("--option=sftp.args=-F none -i %s -o UserKnownHostsFile=%s -o GlobalKnownHostsFile=none -o StrictHostKeyChecking=yes "+
			"-o BatchMode=yes -o IdentitiesOnly=yes -o ServerAliveInterval=60", filepath.Join(home, backup.PrivateKey), filepath.Join(home, backup.KnownHostsKey)))
	}
	return command.Call{Env: env, OnlyEnv: true, Input: c.Input, InputFile: c.InputFile, Output: c.Output, Warnings: c.Warnings, Grace: unlockGrace}.Run(ctx, program, append(options, c.Args...)...)
}

// failure is an error with other words.
type failure struct {
	error
	text string
}

func (f failure) Error() string { return f.text }
func (f failure) Unwrap() error { return f.error }

// causeless matches what restic says after a failure or an interruption, whatever the cause.
var causeless = regexp.MustCompile(`^Is there a repository|signal interrupt received|^Fatal: .*context canceled$`)

// explain shortens restic's complaints, and takes any credential out of them.
func (r Repository) explain(err error) error {
	switch status := command.ExitStatus(err); {
	case err == nil:
		return nil
	case status == exitNoRepository:
		return fmt.Errorf("%w at %s", ErrNoRepository, r.Location())
	case status == exitWrongPassword:
		return failure{err, fmt.Sprintf("the password does not open %s", r.Location())}
	}
	var lines []string
	for line := range strings.Lines(err.Error()) {
		var event struct {
			Message, Item string
			Error         struct{ Message string }
		}
		if start := strings.Index(line, `{"message_type"`); start >= 0 && json.Unmarshal([]byte(line[start:]), &event) == nil {
			line = event.Item + " " + cmp.Or(event.Message, event.Error.Message)
		}
		if line = strings.TrimSpace(line); line != "" && !slices.Contains(lines, line) && !causeless.MatchString(line) && line != r.address(r.Address) {
			lines = append(lines, line)
		}
	}
	if len(lines) > quotedLines {
		lines = append(lines[:1], lines[len(lines)-quotedLines+1:]...)
	}
	text := strings.Join(lines, "; ")
	// restic may exit before it has passed on what ssh said.
	if strings.Contains(text, "unable to start the sftp session") {
		text = "ssh cannot log in: check the address, and the Secret's ssh-privatekey and known_hosts; " + text
	}
	for _, secret := range []string{r.Password, r.Credentials[backup.AccessKeyID], r.Credentials[backup.SecretKey], r.Credentials[backup.SessionToken]} {
		if secret != "" {
			text = strings.ReplaceAll(text, secret, "***")
		}
	}
	return failure{err, fmt.Sprintf("%s: %.1000s", r.Location(), text)}
}

// Snapshots lists the repository, without a lock. If some snapshot cannot be read, it returns the others and fails.
func (r Repository) Snapshots(ctx context.Context) (snapshots []Snapshot, _ error) {
	var warnings string
	// One that is removed meanwhile looks unreadable, but not twice.
	for range 2 {
		text, err := r.Run(ctx, Call{Args: []string{"snapshots", "--json", "--no-lock"}, Warnings: &warnings})
		if snapshots = nil; err != nil {
			return nil, err
		}
		// restic only warns of these, and exits with 0.
		if err := json.Unmarshal(text, &snapshots); err != nil || !strings.Contains(warnings, "Ignoring ") && !strings.Contains(warnings, "could not load snapshots") {
			return snapshots, err
		}
	}
	return snapshots, r.explain(errors.New("it cannot be listed in full: " + warnings))
}

package logs

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/base/files"
)

// A log shipper mounts only /var/log, so no link there may lead out of it. The files of a published
// container therefore lie in /var/log, and the kubelet's directory has the link, by which all else finds them.

// Dir is a pod's log directory, named by its UID. It has a directory, or a link to one, for each container.
type Dir string

// publicLink is a link in a Dir to its public directory. It is made first and removed last, so nothing public is ever lost track of.
const publicLink = ".published"

// public returns ROOT/pods/NAMESPACE_NAME_UID, or "" if the pod has nothing published.
func (d Dir) public() string {
	path, _ := os.Readlink(filepath.Join(string(d), publicLink))
	if filepath.Base(filepath.Dir(path)) != "pods" || !strings.HasSuffix(path, "_"+filepath.Base(string(d))) {
		return ""
	}
	return path
}

// linkDir returns ROOT/containers.
func linkDir(public string) string { return filepath.Join(public, "..", "..", "containers") }

// fit joins a name and a suffix, and shortens the name if no file could be called that.
func fit(name, suffix string) string {
	return name[:max(0, min(len(name), unix.NAME_MAX-len(suffix)))] + suffix
}

// Containers returns the real directory of each container that has one.
func (d Dir) Containers() map[string]string {
	dirs := map[string]string{}
	names, _ := files.Names(string(d)) // It is missing until the pod starts.
	for _, name := range names {
		if dir, err := filepath.EvalSymlinks(filepath.Join(string(d), name) + "/."); err == nil && !strings.Contains(name, ".") {
			dirs[name] = dir
		}
	}
	return dirs
}

// Holding returns the pod's directory in which a container's really is. A runtime that is given
// that one makes it again if it was wiped, which it cannot do through a link.
func (d Dir) Holding(container string) string {
	if target, err := os.Readlink(filepath.Join(string(d), container)); err == nil {
		return filepath.Dir(target)
	}
	return string(d)
}

// Publish puts a container's directory at ROOT/pods/NAMESPACE_NAME_UID/CONTAINER, with upstream kubelet's
// modes, unless the pod has another root already. The logs of a container that is running stay
// where they are if they would have to be copied. After a failure, the container's logs are not published.
func (d Dir) Publish(root string, pod *metav1.ObjectMeta, container string, running bool) error {
	public := d.public()
	if public == "" {
		public = filepath.Join(root, "pods", fit(pod.Namespace+"_"+pod.Name, "_"+string(pod.UID)))
		if err := errors.Join(os.MkdirAll(string(d), 0o700), relink(public, filepath.Join(string(d), publicLink))); err != nil {
			return err
		}
	}
	own, target := filepath.Join(string(d), container), filepath.Join(public, container)
	info, err := os.Lstat(own)
	private := err == nil && info.IsDir()
	if _, err := os.Stat(own); !private {
		if err == nil {
			return nil
		}
		// The link is made anew if its target was wiped, which tells Watch.
		if err := files.Remove(own); err != nil {
			return err
		}
	}
	if err := cmp.Or(files.MakeDirs(filepath.Dir(public), 0o750), files.MakeDirs(public, 0o755)); err != nil {
		return err
	}
	if private {
		return move(own, target, running)
	}
	if err := files.MakeDirs(target, 0o755); err != nil {
		return err
	}
	return os.Symlink(target, own)
}

// move leaves a link in the place of a directory. Within a filesystem that is one step, and a runtime goes on writing.
func move(dir, target string, running bool) error {
	if err := errors.Join(os.RemoveAll(target), os.Symlink(target, target)); err != nil {
		return err
	}
	if unix.Renameat2(unix.AT_FDCWD, dir, unix.AT_FDCWD, target, unix.RENAME_EXCHANGE) == nil {
		return os.Chmod(target, 0o755)
	}
	if err := os.Remove(target); err != nil || running {
		return err
	}
	if err := copyLogs(dir, target); err != nil {
		return errors.Join(err, os.RemoveAll(target))
	}
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	return os.Symlink(target, dir)
}

// copyLogs opens the copy to others only once its files have the mode that a runtime gives them.
func copyLogs(dir, target string) error {
	err := errors.Join(os.Mkdir(target, 0o700), os.CopyFS(target, os.DirFS(dir)))
	names, unread := files.Names(target)
	for _, name := range names {
		err = errors.Join(err, os.Chmod(filepath.Join(target, name), 0o640))
	}
	if err := errors.Join(err, unread); err != nil {
		return err
	}
	return os.Chmod(target, 0o755)
}

// Link makes ROOT/containers/NAME_NAMESPACE_CONTAINER-ID.log lead to the log of the run
// with that id, which is at file below d. It does nothing for a container that is not published.
func (d Dir) Link(pod *metav1.ObjectMeta, file, id string) error {
	public, container := d.public(), filepath.Dir(file)
	if d.Holding(container) != public {
		return nil
	}
	if err := files.MakeDirs(linkDir(public), 0o755); err != nil {
		return err
	}
	name := fit(fmt.Sprintf("%s_%s_%s-%s", pod.Name, pod.Namespace, container, id), ".log")
	return relink(filepath.Join(public, file), filepath.Join(linkDir(public), name))
}

func relink(target, link string) error {
	if old, _ := os.Readlink(link); old == target {
		return nil
	}
	return errors.Join(files.Remove(link), os.Symlink(target, link))
}

// Unlink undoes Link for the logs at or below a path in d. Other pods' links, and other kubelets', stay.
func (d Dir) Unlink(path string) error {
	public := d.public()
	if public == "" {
		return nil
	}
	names, err := files.Names(linkDir(public))
	err = ignoreAbsent(err)
	for _, name := range names {
		link := filepath.Join(linkDir(public), name)
		if target, _ := os.Readlink(link); files.Within(target, filepath.Join(public, path)) {
			err = errors.Join(err, files.Remove(link))
		}
	}
	return err
}

// ignoreAbsent also ignores that a file is in the place of a directory, as when nothing could be published.
func ignoreAbsent(err error) error {
	if errors.Is(err, unix.ENOTDIR) {
		return nil
	}
	return files.IgnoreMissing(err)
}

// Clear removes the logs of all containers, and all that was published. Other files in d stay.
func (d Dir) Clear() error {
	err := d.Unlink(".")
	if public := d.public(); public != "" && files.Exists(public) {
		err = errors.Join(err, os.RemoveAll(public))
	}
	for name := range d.Containers() {
		err = errors.Join(err, os.RemoveAll(filepath.Join(string(d), name)))
	}
	return err
}

// Remove is Clear, and then removes d.
func (d Dir) Remove() error {
	if err := d.Clear(); err != nil {
		return err
	}
	return os.RemoveAll(string(d))
}

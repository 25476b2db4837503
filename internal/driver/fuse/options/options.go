// Package options reads the mount options that a FUSE library gives to fusermount.
package options

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// maxName is the longest string that fsconfig(2) takes.
const maxName = 255

// Options are those of one mount.
type Options struct {
	// Source and Subtype name the filesystem in the mount table. Subtype may be empty.
	Source, Subtype string
	// Flags are those of mount(2).
	Flags uintptr
	// Kernel has the options of FUSE itself, each as "name" or "name=number".
	Kernel []string
	// BlockDevice makes Source the path of a device.
	BlockDevice bool
	// AutoUnmount asks fusermount to stay, and to unmount once the daemon has ended.
	AutoUnmount bool
}

// flags says what each option sets, and what it clears.
var flags = map[string]struct{ set, clear uintptr }{
	"ro": {set: unix.MS_RDONLY}, "rw": {clear: unix.MS_RDONLY},
	"nosuid": {set: unix.MS_NOSUID}, "suid": {clear: unix.MS_NOSUID},
	"nodev": {set: unix.MS_NODEV}, "dev": {clear: unix.MS_NODEV},
	"noexec": {set: unix.MS_NOEXEC}, "exec": {clear: unix.MS_NOEXEC},
	"sync": {set: unix.MS_SYNCHRONOUS}, "async": {clear: unix.MS_SYNCHRONOUS},
	"dirsync": {set: unix.MS_DIRSYNC},
	"noatime": {unix.MS_NOATIME, unix.MS_STRICTATIME}, "atime": {clear: unix.MS_NOATIME},
	"strictatime": {unix.MS_STRICTATIME, unix.MS_NOATIME}, "nostrictatime": {clear: unix.MS_STRICTATIME},
	"relatime": {clear: unix.MS_NOATIME | unix.MS_STRICTATIME}, "norelatime": {},
	"nodiratime": {set: unix.MS_NODIRATIME}, "diratime": {clear: unix.MS_NODIRATIME},
	"nosymfollow": {set: unix.MS_NOSYMFOLLOW}, "symfollow": {clear: unix.MS_NOSYMFOLLOW},
}

// dropped are the options that the real fusermount takes without effect: they are obsolete, or its own to set.
var dropped = []string{"", "nonempty", "large_read", "user", "-n", "fd", "rootmode", "user_id", "group_id"}

// Parse reads a list that commas part, in which a backslash quotes the next byte. It refuses, by name,
// any option that it does not know.
func Parse(list string) (Options, error) {
	o := Options{Flags: unix.MS_NOSUID | unix.MS_NODEV}
	for _, option := range split(list) {
		if err := o.add(option); err != nil {
			return Options{}, err
		}
	}
	o.Source = cmp.Or(o.Source, o.Subtype, "/dev/fuse")
	return o, nil
}

func split(list string) (all []string) {
	var option []byte
	for i := 0; i < len(list); i++ {
		switch {
		case list[i] == ',':
			all, option = append(all, string(option)), nil
		case list[i] == '\\' && i+1 < len(list):
			i++
			fallthrough
		default:
			option = append(option, list[i])
		}
	}
	return append(all, string(option))
}

func (o *Options) add(option string) error {
	name, value, _ := strings.Cut(option, "=")
	flag, isFlag := flags[option]
	switch {
	case isFlag:
		o.Flags = o.Flags&^flag.clear | flag.set
	case name == "fsname":
		o.Source = value
	case name == "subtype":
		o.Subtype = value
	case option == "blkdev":
		o.BlockDevice = true
	case option == "auto_unmount":
		o.AutoUnmount = true
	case option == "allow_other", option == "default_permissions":
		o.Kernel = append(o.Kernel, option)
	case name == "max_read", name == "blksize":
		number, err := strconv.ParseUint(value, 10, 32)
		if err != nil {
			return fmt.Errorf("the mount option %.100q needs a number of bytes", option)
		}
		o.Kernel = append(o.Kernel, fmt.Sprint(name, "=", number))
	case !slices.Contains(dropped, name) && !strings.HasPrefix(name, "x-"):
		return fmt.Errorf("the mount option %.100q is not allowed", option)
	}
	return nil
}

// Unsafe names the options that were asked for, and that Restrict overrules.
func (o Options) Unsafe() (names []string) {
	for _, name := range []string{"suid", "dev"} {
		if o.Flags&flags[name].clear == 0 {
			names = append(names, name)
		}
	}
	return names
}

// Restrict returns what a caller with no privilege gets.
func (o Options) Restrict() (Options, error) {
	if o.BlockDevice {
		return Options{}, fmt.Errorf("the mount option %q is not allowed", "blkdev")
	}
	if i := slices.IndexFunc(o.Kernel, func(option string) bool { return strings.HasPrefix(option, "blksize=") }); i >= 0 {
		return Options{}, fmt.Errorf("the mount option %q is not allowed", o.Kernel[i])
	}
	o.Flags |= unix.MS_NOSUID | unix.MS_NODEV
	o.Source, o.Subtype = escape(o.Source), escape(o.Subtype)
	return o, nil
}

// escape leaves only printable ASCII. The kernel escapes just four bytes in the mount table,
// and its readers, upstream's kubelet among them, split lines at any Unicode space.
func escape(name string) string {
	var escaped strings.Builder
	for _, b := range []byte(name) {
		piece := string(rune(b))
		if b < ' ' || b > '~' {
			piece = fmt.Sprintf("%%%02X", b)
		}
		if escaped.Len()+len(piece) > maxName {
			break
		}
		escaped.WriteString(piece)
	}
	// A hyphen alone parts the halves of a line.
	if escaped.String() == "-" {
		return "%2D"
	}
	return escaped.String()
}

// Type is the filesystem's type in the mount table.
func (o Options) Type() string {
	kind := "fuse"
	if o.BlockDevice {
		kind = "fuseblk"
	}
	if o.Subtype == "" {
		return kind
	}
	return kind + "." + o.Subtype
}

// ForKernel returns Kernel, with the options that tie the mount to a descriptor of /dev/fuse, a mount point's mode and an owner.
func (o Options) ForKernel(device int, mode, uid, gid uint32) []string {
	return append([]string{
		fmt.Sprint("fd=", device), fmt.Sprintf("rootmode=%o", mode&unix.S_IFMT), fmt.Sprint("user_id=", uid), fmt.Sprint("group_id=", gid),
	}, o.Kernel...)
}

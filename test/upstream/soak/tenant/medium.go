package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// fileBytes is the size of the file that stands for a disk on a filesystem.
const fileBytes = 1 << 20

// medium is a block device, or a file on a volume. It is open only for one
// operation at a time, so that an open file never shields it from berth.
type medium struct {
	path string
	// backing is the file behind the loop device.
	backing string
	size    int64
	buffer  []byte
}

// newMedium takes a device or a volume's directory. Loop devices' numbers get
// used again, so it refuses one whose file does not lie under dir.
func newMedium(path, owner, dir string) (*medium, error) {
	m := &medium{path: path}
	file, backing, err := m.open(os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if m.backing = backing; !strings.HasPrefix(backing, dir+"/") {
		return nil, fmt.Errorf("%s is backed by %s, which is not under %s", path, backing, dir)
	}
	if info, err := file.Stat(); err != nil {
		return nil, err
	} else if info.IsDir() {
		if err := m.useFile(owner); err != nil {
			return nil, err
		}
	} else if m.size, err = file.Seek(0, io.SeekEnd); err != nil {
		return nil, err
	}
	// Direct I/O needs it aligned.
	m.buffer, err = unix.Mmap(-1, 0, int(m.size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	return m, err
}

func (m *medium) useFile(owner string) error {
	entries, err := os.ReadDir(m.path)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if entry.Name() != owner && entry.Name() != "lost+found" && entry.Name() != mountPoint {
			return finding("another's bytes: the volume has the file " + entry.Name())
		}
	}
	m.path, m.size = filepath.Join(m.path, owner), fileBytes
	file, err := os.OpenFile(m.path, os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(file.Truncate(fileBytes), file.Sync(), file.Close())
}

// open returns the backing file too, which cannot change while the device is open.
func (m *medium) open(flags int) (*os.File, string, error) {
	file, err := os.OpenFile(m.path, flags, 0)
	if err != nil {
		return nil, "", err
	}
	var stat unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &stat); err != nil {
		return nil, "", errors.Join(err, file.Close())
	}
	number := stat.Dev
	if stat.Mode&unix.S_IFMT == unix.S_IFBLK {
		number = stat.Rdev
	}
	backing, err := os.ReadFile(fmt.Sprintf("/sys/dev/block/%d:%d/loop/backing_file", unix.Major(number), unix.Minor(number)))
	if err != nil {
		return nil, "", errors.Join(err, file.Close())
	}
	return file, strings.TrimSuffix(string(backing), "\n"), nil
}

func (m *medium) use(do func(*os.File) error) error {
	file, backing, err := m.open(os.O_RDWR | unix.O_DIRECT)
	if err != nil {
		return err
	}
	defer file.Close()
	switch backing {
	case m.backing:
		return do(file)
	case m.backing + " (deleted)":
		return finding("a synced write is lost: the volume's file was deleted while in use")
	}
	return finding(fmt.Sprintf("another's device: the number that meant %s now means %s", m.backing, backing))
}

// read returns blocks, which last until the next call.
func (m *medium) read(first, count int) ([]byte, error) {
	blocks := m.buffer[:count*blockBytes]
	return blocks, m.use(func(file *os.File) error {
		_, err := file.ReadAt(blocks, int64(first)*blockBytes)
		return err
	})
}

// write returns once the block is synced.
func (m *medium) write(index int, block []byte) error {
	return m.use(func(file *os.File) error {
		if _, err := file.WriteAt(m.buffer[:copy(m.buffer, block)], int64(index)*blockBytes); err != nil {
			return err
		}
		return file.Sync()
	})
}

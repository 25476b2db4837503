// Command writer is the move benchmark's workload. It fills a file with noise, and then overwrites and syncs one
// page of it at a time. Its journal is not on the volume, so it knows every write that the volume must still have.
package main

import (
	"bytes"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"time"

	"golang.org/x/sys/unix"
)

const (
	pageBytes, pieceBytes = 4 << 10, 1 << 20
	period                = 5 * time.Millisecond
	// stride is a prime, so that the writes are scattered over all pages.
	stride = 7919

	dataFile = "/data/noise"
	// writesFile has a line for each synced write, with its time in nanoseconds and its node.
	writesFile = "/journal/writes"
	// Once checkFile exists, the writer stops, reads all of its data, and makes verdictFile. That is empty if all is right.
	checkFile, verdictFile = "/journal/check", "/journal/verdict"
)

type writer struct {
	data  *os.File
	size  int64
	block cipher.Block
	// synced counts the writes, of which the first is number 1.
	synced int64
}

func main() {
	size := flag.Int64("bytes", 0, "the size of the file, in whole MiB")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), unix.SIGTERM)
	err := run(ctx, *size)
	if stop(); err != nil {
		fmt.Fprintln(os.Stderr, errors.Join(err, judge(err)))
		os.Exit(1)
	}
}

func run(ctx context.Context, size int64) (err error) {
	journal, err := os.OpenFile(writesFile, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer journal.Close()
	lines, err := os.ReadFile(writesFile)
	if err != nil {
		return err
	}
	w := &writer{size: size, synced: int64(bytes.Count(lines, []byte("\n")))}
	if w.block, err = aes.NewCipher(make([]byte, 16)); err != nil {
		return err
	}
	if w.synced == 0 {
		if err := w.fill(); err != nil {
			return err
		}
	}
	if w.data, err = os.OpenFile(dataFile, os.O_RDWR, 0); err != nil {
		return err
	}
	defer w.data.Close()
	for ; ctx.Err() == nil; time.Sleep(period) {
		if _, err := os.Stat(checkFile); err == nil {
			err := judge(w.check())
			<-ctx.Done()
			return err
		}
		if err := w.write(); err != nil {
			return err
		}
		if _, err := fmt.Fprintln(journal, time.Now().UnixNano(), os.Getenv("NODE")); err != nil {
			return err
		}
	}
	return nil
}

// judge keeps the first verdict.
func judge(failure error) error {
	var text []byte
	if failure != nil {
		text = []byte(failure.Error())
	}
	draft := verdictFile + ".draft"
	if err := os.WriteFile(draft, text, 0o600); err != nil {
		return err
	}
	return unix.Renameat2(unix.AT_FDCWD, draft, unix.AT_FDCWD, verdictFile, unix.RENAME_NOREPLACE)
}

// noise gives into what a write puts at an offset. Write 0 is the filling.
func (w *writer) noise(into []byte, write, offset int64) []byte {
	counter := binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, uint64(write)), uint64(offset/aes.BlockSize))
	clear(into)
	cipher.NewCTR(w.block, counter).XORKeyStream(into, into)
	return into
}

func (w *writer) offsetOf(write int64) int64 {
	return write * stride % (w.size / pageBytes) * pageBytes
}

func (w *writer) fill() error {
	file, err := os.Create(dataFile)
	if err != nil {
		return err
	}
	piece := make([]byte, pieceBytes)
	for at := int64(0); at < w.size && err == nil; at += pieceBytes {
		_, err = file.Write(w.noise(piece, 0, at))
	}
	return errors.Join(err, evict(file), file.Close())
}

// evict leaves nothing of a file in the page cache.
func evict(file *os.File) error {
	return errors.Join(file.Sync(), unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
}

func (w *writer) write() error {
	w.synced++
	at := w.offsetOf(w.synced)
	if _, err := w.data.WriteAt(w.noise(make([]byte, pageBytes), w.synced, at), at); err != nil {
		return err
	}
	return unix.Fdatasync(int(w.data.Fd()))
}

func (w *writer) check() error {
	if err := evict(w.data); err != nil {
		return err
	}
	last := map[int64]int64{}
	for write := int64(1); write <= w.synced; write++ {
		last[w.offsetOf(write)] = write
	}
	piece, want := make([]byte, pieceBytes), make([]byte, pageBytes)
	for base := int64(0); base < w.size; base += pieceBytes {
		if _, err := w.data.ReadAt(piece, base); err != nil {
			return err
		}
		for at := base; at < base+pieceBytes; at += pageBytes {
			if !bytes.Equal(piece[at-base:][:pageBytes], w.noise(want, last[at], at)) {
				return fmt.Errorf("the page at byte %d lacks write %d of %d", at, last[at], w.synced)
			}
		}
	}
	return nil
}

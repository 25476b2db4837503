package boltfile

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"os"
)

// bbolt trusts its pages. A garbled link or length sends it round a loop or out of
// memory, which nothing recovers from, and with a garbled meta page it silently
// goes back one commit. So the pages are walked here first, with every bound checked.

// The sizes and flags of bbolt's format 2, whose numbers are in the machine's byte order.
const (
	headerBytes  = 16
	elementBytes = 16
	bucketBytes  = 16
	metaBytes    = 64

	branchPage   = 0x01
	leafPage     = 0x02
	freelistPage = 0x10
	bucketEntry  = 0x01
	// manyFree as a freelist's count means that the count is its first entry.
	manyFree = 0xffff
	// noFreelist is its page in a file whose writer stores none.
	noFreelist = 1<<64 - 1
)

func u16(b []byte) uint64 { return uint64(binary.NativeEndian.Uint16(b)) }
func u32(b []byte) uint64 { return uint64(binary.NativeEndian.Uint32(b)) }
func u64(b []byte) uint64 { return binary.NativeEndian.Uint64(b) }

// meta describes one commit. It is zero if its page is damaged.
type meta struct{ pageBytes, root, freelist, pages, commit uint64 }

func metaAt(image []byte, offset uint64) meta {
	if offset+headerBytes+metaBytes > uint64(len(image)) {
		return meta{}
	}
	m, sum := image[offset+headerBytes:][:metaBytes], fnv.New64a()
	sum.Write(m[:metaBytes-8])
	if sum.Sum64() != u64(m[metaBytes-8:]) {
		return meta{}
	}
	return meta{pageBytes: u32(m[8:]), root: u64(m[16:]), freelist: u64(m[32:]), pages: u64(m[40:]), commit: u64(m[48:])}
}

type walker struct {
	meta
	image  []byte
	seen   map[uint64]bool
	record func(bucket string, key, value []byte)
	damage error
}

// walk passes each record of the last commit that it can reach to record, and
// returns the first damage that it met.
func walk(image []byte, record func(bucket string, key, value []byte)) error {
	first := metaAt(image, 0)
	second := metaAt(image, cmp.Or(first.pageBytes, uint64(os.Getpagesize())))
	w := walker{meta: second, image: image, seen: map[uint64]bool{}, record: record}
	if first.commit >= second.commit && first != (meta{}) {
		w.meta = first
	}
	switch {
	case len(image) == 0:
		return errors.New("it is empty")
	case w.pageBytes < headerBytes:
		return errors.New("it does not begin as a database does")
	case w.pages > uint64(len(image))/w.pageBytes:
		w.damage = errors.New("it is cut short")
	case first == meta{} || second == meta{}:
		w.damage = errors.New("one of its two meta pages is damaged, so its last change may be lost")
	}
	w.tree(w.root, "")
	if w.freelist == noFreelist {
		return w.damage
	}
	if page := w.page(w.freelist); page != nil {
		count := u16(page[10:])
		if count == manyFree {
			count = u64(page[headerBytes:])
		}
		if u16(page[8:]) != freelistPage || count > uint64(len(page)-headerBytes)/8 {
			w.damaged(w.freelist)
		}
	}
	return w.damage
}

func (w *walker) damaged(id uint64) {
	w.damage = cmp.Or(w.damage, fmt.Errorf("its page %d is damaged", id))
}

// page returns a page with those that it overflows into, or nil.
func (w *walker) page(id uint64) []byte {
	end := min(w.pages, uint64(len(w.image))/w.pageBytes)
	if id < end && !w.seen[id] {
		w.seen[id] = true
		page := w.image[id*w.pageBytes:]
		if span := u32(page[12:]) + 1; u64(page) == id && id+span <= end {
			return page[:span*w.pageBytes]
		}
	}
	w.damaged(id)
	return nil
}

func (w *walker) tree(id uint64, bucket string) {
	if page := w.page(id); page != nil {
		w.node(id, page, bucket)
	}
}

// node walks the page of that id, or a small bucket that lies within it.
func (w *walker) node(id uint64, page []byte, bucket string) {
	size := uint64(len(page))
	if size < headerBytes || headerBytes+u16(page[10:])*elementBytes > size {
		w.damaged(id)
		return
	}
	kind := u16(page[8:])
	if kind != branchPage && kind != leafPage {
		w.damaged(id)
		return
	}
	for i := range u16(page[10:]) {
		element := page[headerBytes+i*elementBytes:]
		if kind == leafPage {
			w.entry(id, element, bucket)
			continue
		}
		if u32(element)+u32(element[4:]) > uint64(len(element)) {
			w.damaged(id)
		}
		w.tree(u64(element[8:]), bucket)
	}
}

// entry takes a leaf's element, followed by the rest of its page.
func (w *walker) entry(id uint64, element []byte, bucket string) {
	start, keyBytes, valueBytes := u32(element[4:]), u32(element[8:]), u32(element[12:])
	if start < elementBytes || start+keyBytes+valueBytes > uint64(len(element)) {
		w.damaged(id)
		return
	}
	key, value := element[start:][:keyBytes], element[start+keyBytes:][:valueBytes]
	switch {
	case u32(element)&bucketEntry == 0:
		w.record(bucket, key, value)
	case valueBytes < bucketBytes:
		w.damaged(id)
	case u64(value) == 0:
		w.node(id, value[bucketBytes:], string(key))
	default:
		w.tree(u64(value), string(key))
	}
}

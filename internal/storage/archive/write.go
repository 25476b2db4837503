package archive

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"hash"
	"io"
	"slices"
)

// grain is the least that is left out for being zeros.
const grain = 4096

// Writer writes one stream, which no Reader accepts unless End has succeeded.
type Writer struct {
	to  *bufio.Writer
	sum hash.Hash
	// next is the first byte that no piece has had.
	next, size int64
}

// NewWriter begins a stream.
func NewWriter(to io.Writer, h Header) (*Writer, error) {
	if err := h.check(); err != nil {
		return nil, fmt.Errorf("the volume cannot be exported: %w", err)
	}
	text, err := json.Marshal(h)
	if err != nil {
		return nil, err
	}
	w, be := &Writer{to: bufio.NewWriterSize(to, 64<<10), sum: sha256.New(), size: h.SizeBytes}, binary.BigEndian
	return w, w.write(slices.Concat(be.AppendUint32([]byte(magic), uint32(len(text))), text, be.AppendUint32(nil, checksum(text))))
}

func (w *Writer) write(data []byte) error {
	w.sum.Write(data)
	_, err := w.to.Write(data)
	return err
}

func (w *Writer) piece(data []byte, offset int64) error {
	if err := w.write(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(nil, uint64(offset)), uint32(len(data)))); err != nil {
		return err
	}
	return w.write(data)
}

// Add writes a part of the volume that lies after all others so far, less its zeros.
func (w *Writer) Add(data []byte, offset int64) error {
	if offset < w.next || int64(len(data)) > w.size-offset {
		return fmt.Errorf("%d bytes at byte %d are out of order, or outside the volume", len(data), offset)
	}
	w.next = offset + int64(len(data))
	for start := 0; start < len(data); {
		end := start
		for end < len(data) && int64(end-start) < mostPieceBytes && !zeros(data[end:min(end+grain, len(data))]) {
			end = min(end+grain, len(data))
		}
		if end == start {
			end += grain
		} else if err := w.piece(data[start:end], offset+int64(start)); err != nil {
			return err
		}
		start = end
	}
	return nil
}

func zeros(data []byte) bool { return data[0] == 0 && bytes.Equal(data[1:], data[:len(data)-1]) }

// End says that the stream is whole.
func (w *Writer) End() error {
	if err := w.piece(nil, w.size); err != nil {
		return err
	}
	if _, err := w.to.Write(w.sum.Sum(nil)); err != nil {
		return err
	}
	return w.to.Flush()
}

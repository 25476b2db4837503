package archive

import (
	"bufio"
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"hash"
	"io"
	"strings"
)

// Reader reads one stream.
type Reader struct {
	Header
	from *bufio.Reader
	sum  hash.Hash
}

func damaged(format string, args ...any) error {
	return fmt.Errorf("%w: %w", ErrDamaged, fmt.Errorf(format, args...))
}

// NewReader reads a stream's header. It fails with ErrDamaged, or as from does.
func NewReader(from io.Reader) (*Reader, error) {
	r := &Reader{from: bufio.NewReaderSize(from, 64<<10), sum: sha256.New()}
	start := make([]byte, len(magic)+4)
	if _, err := r.from.Peek(1); err == io.EOF {
		return nil, damaged("it is empty")
	} else if err != nil {
		return nil, err
	}
	if err := r.read(start); err != nil {
		return nil, err
	}
	length := int64(binary.BigEndian.Uint32(start[len(magic):]))
	switch {
	case !strings.HasPrefix(string(start), family):
		return nil, damaged("it does not begin as those of berth volume export do")
	case !strings.HasPrefix(string(start), magic):
		return nil, damaged("it is of a later version of the format, or damaged")
	case length > mostHeaderBytes:
		return nil, damaged("its header is damaged")
	}
	text := make([]byte, length+4)
	if err := r.read(text); err != nil {
		return nil, err
	}
	if checksum(text[:length]) != binary.BigEndian.Uint32(text[length:]) || json.Unmarshal(text[:length], &r.Header) != nil {
		return nil, damaged("its header is damaged")
	}
	if err := r.check(); err != nil {
		return nil, damaged("%w", err)
	}
	return r, nil
}

func (r *Reader) read(data []byte) error {
	_, err := io.ReadFull(r.from, data)
	if r.sum.Write(data); err == io.EOF || err == io.ErrUnexpectedEOF {
		return damaged("it is cut short")
	}
	return err
}

// Each calls visit with every piece, and returns nil only if the stream is whole, and has nothing after its end.
// Until then, nothing that visit has got can be trusted. It fails with ErrDamaged, or as the stream or visit does.
func (r *Reader) Each(visit func(data []byte, offset int64) error) error {
	head, buffer := make([]byte, 12), make([]byte, mostPieceBytes)
	for next := int64(0); ; {
		if err := r.read(head); err != nil {
			return err
		}
		offset, length := int64(binary.BigEndian.Uint64(head)), int64(binary.BigEndian.Uint32(head[8:]))
		switch {
		case length == 0 && offset == r.SizeBytes:
			return r.end()
		case length == 0 || length > mostPieceBytes || offset < next || length > r.SizeBytes-offset:
			return damaged("it is damaged after byte %d of the volume", next)
		}
		if err := r.read(buffer[:length]); err != nil {
			return err
		}
		if err := visit(buffer[:length], offset); err != nil {
			return err
		}
		next = offset + length
	}
}

func (r *Reader) end() error {
	want, got := r.sum.Sum(nil), make([]byte, sha256.Size)
	if err := r.read(got); err != nil {
		return err
	}
	if !bytes.Equal(got, want) {
		return damaged("it is damaged: its checksum does not match")
	}
	if _, err := r.from.ReadByte(); err != io.EOF {
		return cmp.Or(err, damaged("something follows its end"))
	}
	return nil
}

// Expand is Each for a writer, which gets every byte of the volume.
func (r *Reader) Expand(to io.Writer) error {
	next, blank := int64(0), make([]byte, mostPieceBytes)
	write := func(data []byte, offset int64) error {
		for ; next < offset; next += min(offset-next, mostPieceBytes) {
			if _, err := to.Write(blank[:min(offset-next, mostPieceBytes)]); err != nil {
				return err
			}
		}
		if len(data) == 0 {
			return nil
		}
		next += int64(len(data))
		_, err := to.Write(data)
		return err
	}
	if err := r.Each(write); err != nil {
		return err
	}
	return write(nil, r.SizeBytes)
}

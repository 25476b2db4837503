package archive

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/placement"
)

func export(t testing.TB, h Header, volume []byte) []byte {
	var stream bytes.Buffer
	w, err := NewWriter(&stream, h)
	if err != nil {
		t.Fatal(err)
	}
	if err := errors.Join(w.Add(volume, 0), w.End()); err != nil {
		t.Fatal(err)
	}
	return stream.Bytes()
}

func expand(stream io.Reader) (Header, []byte, error) {
	r, err := NewReader(stream)
	if err != nil {
		return Header{}, nil, err
	}
	var volume bytes.Buffer
	err = r.Expand(&volume)
	return r.Header, volume.Bytes(), err
}

func small(t testing.TB) []byte {
	volume := make([]byte, 2*grain+512)
	volume[1], volume[len(volume)-1] = 1, 2
	return export(t, Header{Claim: "data", SizeBytes: int64(len(volume)), SectorBytes: 512}, volume)
}

func TestAVolumeReturnsAndItsZerosAreNotSent(t *testing.T) {
	volume := make([]byte, 8*units.Mi+512)
	copy(volume[3*grain+5:], bytes.Repeat([]byte("data"), int(units.Mi/2)))
	h := Header{Namespace: "ns", Claim: "data", SizeBytes: int64(len(volume)), FSType: placement.XFS}
	stream := export(t, h, volume)
	if len(stream) > int(2*units.Mi)+2*grain {
		t.Errorf("2Mi of data take %d bytes", len(stream))
	}
	if header, got, err := expand(iotest.HalfReader(bytes.NewReader(stream))); err != nil || header != h || !bytes.Equal(got, volume) {
		t.Errorf("got %+v, %d bytes and %v", header, len(got), err)
	}
}

func TestEveryCutFlipAndAdditionIsRefused(t *testing.T) {
	whole := small(t)
	refused := func(what string, at int, stream []byte) {
		if r, err := NewReader(bytes.NewReader(stream)); errors.Is(err, ErrDamaged) {
			return
		} else if err != nil || !errors.Is(r.Each(func([]byte, int64) error { return nil }), ErrDamaged) {
			t.Fatalf("a stream that is %s at byte %d is not called damaged", what, at)
		}
	}
	for at := range whole {
		if at > 200 && at < len(whole)-600 && at%97 != 0 {
			continue // These are all within one piece.
		}
		flipped := slices.Clone(whole)
		flipped[at] ^= 1 << (at % 8)
		refused("cut", at, whole[:at])
		refused("flipped", at, flipped)
	}
	refused("continued", len(whole), append(slices.Clone(whole), 0))
	// A failure of what gives the stream is no damage, and no success even after the end.
	if _, _, err := expand(io.MultiReader(bytes.NewReader(whole), iotest.ErrReader(io.ErrClosedPipe))); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("got %v", err)
	}
}

func withHeader(text string) []byte {
	return binary.BigEndian.AppendUint32(append(binary.BigEndian.AppendUint32([]byte(magic), uint32(len(text))), text...), checksum([]byte(text)))
}

func TestAHeaderThatDescribesNoVolumeIsRefused(t *testing.T) {
	for text, field := range map[string]string{
		`{"sizeBytes": -512}`: "sizeBytes", `{"sizeBytes": 9000000000000000000}`: "sizeBytes", `{"sizeBytes": 512}`: "sectorBytes",
		`{"sizeBytes": 512, "fsType": "vfat"}`: "vfat", `{"claim": "../x"}`: "claim", `{"namespace": "a b"}`: "namespace", `[]`: "header",
	} {
		if _, err := NewReader(bytes.NewReader(withHeader(text))); !errors.Is(err, ErrDamaged) || !strings.Contains(err.Error(), field) {
			t.Errorf("%s gives %v", text, err)
		}
	}
}

// FuzzStream gives a header its right checksum, or hardly any input would get past that.
func FuzzStream(f *testing.F) {
	whole := small(f)
	end := len(magic) + 4 + int(binary.BigEndian.Uint32(whole[len(magic):]))
	f.Add(string(whole[len(magic)+4:end]), whole[end+4:])
	f.Add(`{"sizeBytes": 512, "fsType": "ext4"}`, []byte{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 7})
	f.Add("", whole)
	f.Fuzz(func(t *testing.T, header string, stream []byte) {
		if header != "" {
			stream = append(withHeader(header), stream...)
		}
		var next int64
		r, err := NewReader(bytes.NewReader(stream))
		if err == nil {
			err = r.Each(func(data []byte, offset int64) error {
				if offset < next || offset > r.SizeBytes || offset+int64(len(data)) > r.SizeBytes {
					t.Fatalf("%d bytes at %d follow byte %d, of %d", len(data), offset, next, r.SizeBytes)
				}
				next = offset + int64(len(data))
				return nil
			})
		}
		if (err == nil) != bytes.Equal(stream, whole) || err != nil && !errors.Is(err, ErrDamaged) {
			t.Fatalf("got %v", err)
		}
	})
}

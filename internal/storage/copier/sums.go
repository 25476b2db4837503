package copier

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/sha256"
	"encoding/hex"
	"io"
	"unsafe"

	"berth.io/berth/internal/base/units"
)

const (
	leastChunk = 64 * units.Ki
	// mostChunks keeps the hashes within 16 MiB.
	mostChunks = 1 << 20
	// MostSumBytes is the most that a Replica's Sums reads.
	MostSumBytes = mostChunks * int64(len(sum{}))
)

// ChunkBytes returns the unit in which a volume of that size is compared and copied.
func ChunkBytes(size int64) int64 {
	chunk := leastChunk
	for size > chunk*mostChunks {
		chunk *= 2
	}
	return chunk
}

// Digest sums up the hashes of all of a volume's chunks. Only those that were made with one key can be compared.
type Digest string

// sum is a chunk's hash. That of zeros is zero.
type sum [16]byte

// unknown stands for a chunk whose write may or may not have landed.
var unknown = sum{1}

// table has the hash of each chunk of a volume. The hash is GMAC, which is about as fast as
// memory, and for which a tenant cannot choose two chunks that collide without knowing the key.
type table struct {
	size, chunk int64
	mac         cipher.AEAD
	sums        []sum
}

func newTable(size int64, key string) (table, error) {
	secret, chunk := sha256.Sum256([]byte(key)), ChunkBytes(size)
	block, err := aes.NewCipher(secret[:16])
	if err != nil {
		return table{}, err
	}
	mac, err := cipher.NewGCM(block)
	return table{size, chunk, mac, make([]sum, (size+chunk-1)/chunk)}, err
}

// note records a chunk's hash, and says whether it had another.
func (t table) note(i int, data []byte) (changed bool) {
	var now sum
	if data[0] != 0 || !bytes.Equal(data[1:], data[:len(data)-1]) {
		var nonce [12]byte
		t.mac.Seal(now[:0], nonce[:], nil, data)
	}
	if changed = now != t.sums[i]; changed { // A page of zeros that is never written takes no memory.
		t.sums[i] = now
	}
	return changed
}

func (t table) bytes() []byte { return unsafe.Slice(&t.sums[0][0], len(t.sums)*len(sum{})) }

func (t table) digest() Digest {
	digest := sha256.Sum256(t.bytes())
	return Digest(hex.EncodeToString(digest[:]))
}

// replace takes the hashes that another table's bytes give, and calls differs with each chunk that had another.
func (t table) replace(sums io.Reader, differs func(chunk int)) error {
	var theirs sum
	for i := range t.sums {
		if _, err := io.ReadFull(sums, theirs[:]); err != nil {
			return err
		}
		if theirs != t.sums[i] {
			t.sums[i] = theirs
			differs(i)
		}
	}
	return nil
}

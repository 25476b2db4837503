package inventory

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/host/blockdev"
)

// Observation is what tells a disk from another that has its ID. Ledgers store it.
type Observation struct {
	Attachment string `json:"attachment,omitempty"`
	SizeBytes  int64  `json:"sizeBytes,omitempty"`
	// WrittenBytes is the kernel's count, or zero where it keeps none.
	WrittenBytes uint64 `json:"writtenBytes,omitempty"`
	// BackingFile is set for a loop device whose file can be seen.
	BackingFile durable.Stamp `json:"backingFile,omitzero"`
	// Signatures are sorted words of the form TYPE:UUID.
	Signatures string `json:"signatures,omitempty"`
	// HasHead says that its first MiB is not all zeros.
	HasHead bool `json:"hasHead,omitempty"`
	// Fingerprint is a hash of its two ends and of a sample of the rest, if one was asked for.
	Fingerprint string `json:"fingerprint,omitempty"`
}

// Signature returns the word of Signatures that has that type, or "".
func (o Observation) Signature(kind string) string {
	for word := range strings.FieldsSeq(o.Signatures) {
		if strings.HasPrefix(word, kind+":") {
			return word
		}
	}
	return ""
}

// Has says whether a word is among Signatures.
func (o Observation) Has(signature string) bool {
	return slices.Contains(strings.Fields(o.Signatures), signature)
}

// Glance is the part of Observe that opens no device.
func (inv *Inventory) Glance(d Disk) Observation {
	o := Observation{Attachment: d.Attachment(), SizeBytes: d.SizeBytes, WrittenBytes: inv.writtenBytes(d)}
	if d.Kind == Loop {
		o.BackingFile, _ = durable.StampOf(d.BackingFile) // It may be in another mount namespace.
	}
	return o
}

// Observe reads a disk without claiming it, so its holder may be using it.
func (inv *Inventory) Observe(ctx context.Context, d Disk, fingerprint bool) (Observation, error) {
	o := inv.Glance(d)
	if inv.simulated {
		return o, nil
	}
	return read(ctx, inv, d, func(ctx context.Context, r *blockdev.Reader) (_ Observation, err error) {
		// This read comes first because wipefs takes an unreadable disk for a blank one.
		head, tail := r.Ends()
		if _, o.HasHead, err = r.FirstData(head); err != nil {
			return o, err
		}
		found, err := signatures(ctx, d.Path)
		if err != nil {
			return o, err
		}
		var words []string
		for _, s := range found {
			words = append(words, escape(s.Type)+":"+escape(s.UUID))
		}
		slices.Sort(words)
		o.Signatures = strings.Join(slices.Compact(words), " ")
		if fingerprint {
			hash := sha256.New()
			err = r.Data(append(r.Samples(), head, tail), func(offset int64, block []byte) bool {
				fmt.Fprintln(hash, offset)
				hash.Write(block)
				return true
			})
			o.Fingerprint = fmt.Sprintf("%x", hash.Sum(nil)[:16])
		}
		return o, err
	})
}

// Package archive writes and reads the stream that holds one exported volume. It
// knows no pool and no ledger, and takes nothing in a stream on trust.
//
//	magic   "berth volume 1\n"
//	header  its length (4 bytes), its JSON, and the CRC-32C of that (4 bytes)
//	pieces  each an offset (8 bytes), a length (4 bytes), and that many bytes of the volume
//	end     the volume's size (8 bytes), a length of zero (4 bytes), and the SHA-256 of all before it
//
// Numbers are big-endian. Pieces ascend and do not overlap, and what none of them has is zeros.
package archive

import (
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
)

const (
	family = "berth volume "
	magic  = family + "1\n"
	// mostHeaderBytes and mostPieceBytes bound what a reader holds in memory.
	mostHeaderBytes = 4 * units.Ki
	mostPieceBytes  = units.Mi
)

// ErrDamaged means that a stream is not a whole export. It is a model.ErrInvalid.
var ErrDamaged = fmt.Errorf("%w export", model.ErrInvalid)

// Header describes the volume.
type Header struct {
	// Namespace, Claim and Class are those that it had, as far as they were known.
	Namespace string `json:"namespace,omitempty"`
	Claim     string `json:"claim,omitempty"`
	Class     string `json:"class,omitempty"`
	SizeBytes int64  `json:"sizeBytes"`
	// SectorBytes is set if its content counts in sectors, as that of a raw or encrypted volume does.
	SectorBytes uint32 `json:"sectorBytes,omitempty"`
	// FSType is empty for a raw block volume.
	FSType    string `json:"fsType,omitempty"`
	Encrypted bool   `json:"encrypted,omitempty"`
	// Unused says that its filesystem has never been given to a pod.
	Unused bool `json:"unused,omitempty"`
	// Time is the moment that it shows.
	Time time.Time `json:"time"`
}

func (h Header) check() error {
	for field, name := range map[string]string{"namespace": h.Namespace, "claim": h.Claim, "class": h.Class} {
		if name != "" && len(validation.IsDNS1123Subdomain(name)) > 0 {
			return fmt.Errorf("its %s cannot be %.40q", field, name)
		}
	}
	switch counts := h.FSType == "" || h.Encrypted; {
	case h.SizeBytes <= 0 || h.SizeBytes > placement.MaxBytes || h.SizeBytes%512 != 0:
		return fmt.Errorf("its sizeBytes cannot be %d", h.SizeBytes)
	case counts && h.SectorBytes != 512 && h.SectorBytes != 4096, !counts && h.SectorBytes != 0:
		return fmt.Errorf("its sectorBytes cannot be %d", h.SectorBytes)
	}
	return placement.CheckFilesystem(h.FSType)
}

// Fit returns a demand for a volume that takes this one's bytes. It refuses one that asks for other content.
func (h Header) Fit(d placement.Demand) (placement.Demand, error) {
	d.Bytes, d.SectorBytes = h.SizeBytes, h.SectorBytes
	switch {
	case d.FSType != h.FSType:
		return d, fmt.Errorf("it makes %s, and the export has %s", cmp.Or(d.FSType, "raw volumes"), cmp.Or(h.FSType, "a raw volume"))
	case d.Encrypted && !h.Encrypted:
		return d, errors.New("it encrypts, and the export is not encrypted")
	case !d.Encrypted && h.Encrypted:
		return d, errors.New("it does not encrypt, and the export is encrypted")
	}
	return d, nil
}

func checksum(header []byte) uint32 { return crc32.Checksum(header, crc32.MakeTable(crc32.Castagnoli)) }

package file

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

const (
	labelVersion  = 1
	maxLabelBytes = 64 << 10
)

// label is all that rebuilding a volume's record takes. It is outside the
// image, where no tenant can write.
type label struct {
	Version int `json:"berthLabel"`
	ledger.Description
}

func labelOf(v ledger.Volume) label { return label{labelVersion, v.Description} }

// describes says whether the label is that volume's, and for the same claim. Its size may have changed.
func (l label) describes(v ledger.Volume) bool {
	sameClaim := v.Rebinding || l.ClaimNamespace == v.ClaimNamespace && l.ClaimName == v.ClaimName
	return sameClaim && l.ID == v.ID && l.FSType == v.FSType && l.Encrypted == v.Encrypted && l.Source == v.Source && (l.SnapshotAt == v.SnapshotAt || v.Arriving())
}

func writeLabel(v ledger.Volume) error { return writeJSON(path(v, labelSuffix), labelOf(v)) }

func writeJSON(file string, value any) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	return durable.WriteFile(file, append(text, '\n'), 0o600)
}

// readLabel fails with fs.ErrNotExist, ledger.ErrCorrupt or ledger.ErrNewer, among other errors.
func readLabel(directory, name string) (l label, err error) {
	file := filepath.Join(directory, name+labelSuffix)
	text, err := readSmall(file)
	if err != nil {
		return l, err
	}
	err = ledger.Decode(file, text, &l, &l.Version, func() error {
		if !utf8.Valid(text) || l.Handle() != name || !ledger.ValidName.MatchString(l.Name) || l.Pool == "" || l.SizeBytes <= 0 || l.SizeBytes > placement.MaxBytes || placement.CheckFilesystem(l.FSType) != nil ||
			l.SectorBytes != 0 && l.SectorBytes != largeSector {
			return fmt.Errorf("it is not a label of volume %q", name)
		}
		return nil
	})
	return l, err
}

func checkLabel(v ledger.Volume) error {
	l, err := readLabel(v.Directory, v.Handle())
	if err == nil && l != labelOf(v) {
		err = fmt.Errorf("%s disagrees with the ledger", path(v, labelSuffix))
	}
	return err
}

func split(file string) (name, suffix string) {
	suffix = filepath.Ext(file)
	return strings.TrimSuffix(file, suffix), suffix
}

// Discover looks through a directory for volumes that are not among known. It
// returns those that labels describe, and an error for each image or draft that
// none does. It changes nothing, and takes a missing directory for an empty one.
func Discover(directory string, known ledger.Volumes) (found []ledger.Volume, strays []error, err error) {
	entries, err := os.ReadDir(directory)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, nil, err
	}
	here := map[string]bool{}
	for v := range known.All() {
		if v.Directory == directory {
			here[v.Handle()] = true
		}
	}
	for _, entry := range entries {
		name, suffix := split(entry.Name())
		if here[name] || !slices.Contains([]string{imageSuffix, draftSuffix, labelSuffix}, suffix) {
			continue
		}
		file := filepath.Join(directory, entry.Name())
		l, err := readLabel(directory, name)
		_, recorded := known.Lookup(l.Name)
		v := ledger.Volume{Description: l.Description, Kind: placement.File, Phase: ledger.Ready, Directory: directory, Rebuilt: true}
		switch {
		case suffix == draftSuffix:
			strays = append(strays, fmt.Errorf("%s is a volume that was never finished, and can be removed", file))
		case suffix == imageSuffix && err != nil:
			strays = append(strays, fmt.Errorf("%s is left alone, because nothing says whose it is: %w", file, err))
		case suffix == imageSuffix && recorded:
			strays = append(strays, fmt.Errorf("%s is left alone, because another volume has its name", file))
		case suffix == labelSuffix && err == nil && !recorded && (exists(imagePath(v)) || !exists(path(v, draftSuffix))):
			if v.Due = pool.Rediscover(v, imagePath(v)); v.SnapshotAt != 0 {
				v.HeldBytes = heldFor(v, allocatedBytes(imagePath(v)))
			}
			found = append(found, v)
		}
	}
	return found, strays, nil
}

package numa

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/spare"
)

const fileVersion = 1

// Pins is what each pinned pod has.
type Pins map[types.UID]Pin

type file struct {
	Version int  `json:"version"`
	Pods    Pins `json:"pods"`
}

// Check says what is wrong with a file's content. One of a later version is not damaged.
func Check(text []byte) error {
	var f file
	err := json.Unmarshal(text, &f)
	switch {
	case f.Version > fileVersion:
		return nil
	case err == nil && f.Version != fileVersion:
		return errors.New("it has no version")
	}
	return err
}

// Load reads what Save wrote. A missing file holds no pins.
func Load(path string) (Pins, error) {
	f, err := files.ReadJSON[file](path)
	if errors.Is(err, fs.ErrNotExist) {
		return Pins{}, nil
	}
	if err == nil && f.Version != fileVersion {
		err = fmt.Errorf("it is of version %d, and this berth reads %d", f.Version, fileVersion)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot tell from %s which CPUs pods have: %w; restore the file, or remove it to unpin the pods that are running", path, err)
	}
	return f.Pods, nil
}

// Save replaces the file, durably.
func Save(path string, pins Pins) error {
	text, err := json.Marshal(file{fileVersion, pins})
	if err != nil {
		return err
	}
	return spare.Write(path, text)
}

package ledger

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"berth.io/berth/internal/base/durable"
)

// Decode reads the JSON of a stored file into a value that holds its version, and then calls check
// if that is set. It fails with ErrNewer or ErrCorrupt, and names the source. The value is then not to be used.
func Decode(source string, text []byte, into any, version *int, check func() error) error {
	err := json.Unmarshal(text, into)
	switch {
	case *version > Version:
		return fmt.Errorf("%s was %w", source, ErrNewer)
	case err == nil && *version < 1:
		err = errors.New("it has no version")
	case err == nil && check != nil:
		err = check()
	}
	if err != nil {
		return fmt.Errorf("%s is %w: %w", source, ErrCorrupt, err)
	}
	return nil
}

// ReadFile is Decode for the file at a path.
func ReadFile(path string, into any, version *int, check func() error) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return Decode(path, text, into, version, check)
}

// WriteFile stores a value as JSON, durably. It writes only what is new, so that a full root can start.
func WriteFile(path string, value any) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	text = append(text, '\n')
	if old, err := os.ReadFile(path); err == nil && string(old) == string(text) {
		return nil
	}
	return durable.WriteFile(path, text, 0o600)
}

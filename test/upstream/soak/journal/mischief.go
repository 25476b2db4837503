package journal

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
)

// Mischief is something that a tenant can do to its own volume, and that must harm nobody.
type Mischief string

// The kinds of mischief.
const (
	Detach  Mischief = "detach"
	Discard Mischief = "discard"
	Mount   Mischief = "mount"
)

// Order asks a pod for some mischief.
func (j Journal) Order(pod string, mischief Mischief) error {
	if err := os.Remove(j.path(pod, ".obeyed")); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return j.replace(pod, ".order", string(mischief))
}

// Ordered returns what a pod has been asked for and has not done, or "".
func (j Journal) Ordered(pod string) (Mischief, error) {
	text, err := os.ReadFile(j.path(pod, ".order"))
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return Mischief(text), err
}

// Obeyed records that a pod has tried, and how that ended.
func (j Journal) Obeyed(pod string, outcome error) error {
	return errors.Join(os.Remove(j.path(pod, ".order")), j.replace(pod, ".obeyed", fmt.Sprint(outcome)))
}

// Outcome returns "" until the pod has obeyed its last order, and then "<nil>" or the error that it met.
func (j Journal) Outcome(pod string) string {
	text, _ := os.ReadFile(j.path(pod, ".obeyed"))
	return string(text)
}

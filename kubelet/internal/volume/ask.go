package volume

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"
)

// How long a filesystem gets to answer: for a pod that is starting, and for statistics.
const (
	setUpPatience   = 10 * time.Second
	measurePatience = 2 * time.Second
)

var errNoAnswer = errors.New("its server, daemon or disk does not answer")

// question names a look at a path. Statistics ask for no pod.
type question struct {
	pod  types.UID
	path string
}

// ask makes a call that a filesystem may never answer, as when its NFS server is dead. Such a
// call cannot be interrupted. It is left waiting, and until it returns the same question fails at once.
func ask[T any](m *Manager, q question, patience time.Duration, call func() (T, error)) (none T, _ error) {
	type answer struct {
		value T
		err   error
	}
	if release, busy := m.asking.Try(q); busy == nil {
		done := make(chan answer, 1)
		go func() {
			value, err := call()
			release()
			done <- answer{value, err}
		}()
		select {
		case a := <-done:
			return a.value, a.err
		case <-time.After(patience):
		}
	}
	return none, fmt.Errorf("%s: %w", q.path, errNoAnswer)
}

// attempt is ask for a step of a pod's set-up that returns no value.
func (m *Manager) attempt(q question, call func() error) error {
	_, err := ask(m, q, setUpPatience, func() (struct{}, error) { return struct{}{}, call() })
	return err
}

func (m *Manager) statfs(q question, patience time.Duration) (unix.Statfs_t, error) {
	return ask(m, q, patience, func() (stat unix.Statfs_t, err error) {
		err = unix.Statfs(q.path, &stat)
		return stat, err
	})
}

// checkAnswers keeps a container's start, which looks into each of its volumes, from hanging on one.
func (m *Manager) checkAnswers(pod types.UID, path string) error {
	if _, err := m.statfs(question{pod, path}, setUpPatience); errors.Is(err, errNoAnswer) {
		return err
	}
	return nil
}

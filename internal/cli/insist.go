package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"berth.io/berth/internal/node/supervisor"
	"berth.io/berth/internal/standalone"
)

const (
	// hurryPatience is how long a node gets to stop after a second signal.
	hurryPatience = 12 * time.Second
	// abandonPatience is how long it then gets to kill and detach what is left.
	abandonPatience = 8 * time.Second
)

// untilInsisted calls run, which runs the node of config. A second signal hurries
// the node's stop, and if run does not return even then, this does without it.
func (a *app) untilInsisted(ctx context.Context, config *standalone.Config, kubeletDir string, run func() error) error {
	hurry, done := make(chan struct{}), make(chan error, 1)
	config.Runtime.Hurry = hurry
	runtime := config.Runtime
	go func() { done <- run() }()
	select {
	case err := <-done:
		return err
	case <-a.insisted:
	}
	close(hurry)
	select {
	case err := <-done:
		return err
	case <-time.After(hurryPatience):
	}
	gaveUp := fmt.Errorf("the node did not stop within %v of the second signal; its next start finishes the clean-up", hurryPatience)
	if supervisor.Detached(ctx) {
		return gaveUp
	}
	abandoned := make(chan error, 1)
	go func() { abandoned <- runtime.Abandon(a.root, kubeletDir) }()
	select {
	case err := <-abandoned:
		return errors.Join(gaveUp, err)
	case <-time.After(abandonPatience):
		return gaveUp
	}
}

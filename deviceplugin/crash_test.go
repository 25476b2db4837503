//go:build root

package deviceplugin_test

import (
	"context"
	"errors"
	"log"
	"log/slog"
	"math/rand/v2"
	"os"
	"os/exec"
	"testing"
	"time"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/testbed"
)

// agentVariable makes the test binary the agent of the machine in that directory.
const agentVariable = "BERTH_TEST_AGENT"

func TestMain(m *testing.M) {
	dir := os.Getenv(agentVariable)
	if dir == "" {
		testbed.Main(m)
		return
	}
	config := agentConfig(dir)
	config.Log = slog.Default()
	a, err := agent.Open(context.Background(), config)
	if err == nil {
		err = a.Run(context.Background())
	}
	log.Fatal(err)
}

// keepCrashing runs agents as processes, one after another until ctx ends. Each
// dies by SIGKILL: at a failpoint, or just after a few signs of progress.
func (m *machine) keepCrashing(ctx context.Context, random *rand.Rand, progress <-chan struct{}) (crashes int) {
	points := []failpoint.Point{
		"", "", "", "", failpoint.CreateReserved, failpoint.CreateMade, failpoint.CreateCommitted, failpoint.DeleteRecorded,
		failpoint.WipeRecorded, failpoint.WipeAdvanced, failpoint.WipeZeroed, failpoint.WipeCommitted,
	}
	for ; ctx.Err() == nil; crashes++ {
		life, kill := context.WithCancel(ctx)
		cmd := exec.CommandContext(life, "/proc/self/exe")
		cmd.Env = append(os.Environ(), agentVariable+"="+m.dir, failpoint.Variable+"="+string(points[random.IntN(len(points))]))
		ended := make(chan error, 1)
		go func() {
			defer kill()
			_, err := cmd.Output()
			ended <- err
		}()
		for range 2 + random.IntN(8) {
			select {
			case <-progress:
			case <-life.Done():
			}
		}
		time.Sleep(time.Duration(random.IntN(20_000)) * time.Microsecond)
		kill()
		if exit, ran := errors.AsType[*exec.ExitError](<-ended); ran && exit.Exited() {
			m.t.Errorf("the agent ended by itself: %s", exit.Stderr)
			return crashes
		}
	}
	return crashes
}

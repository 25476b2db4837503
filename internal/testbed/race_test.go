//go:build race

package testbed

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/command"
)

func TestARaceInAProcessThatIsKilledIsReported(t *testing.T) {
	const variable = "BERTH_TESTBED_RACER"
	if os.Getenv(variable) != "" {
		shared, done := 0, make(chan struct{})
		go func() { shared++; close(done) }()
		shared++
		<-done
		Check(t, unix.Kill(os.Getpid(), unix.SIGKILL))
	}
	dir := t.TempDir()
	Check(t, races(dir))
	_, err := command.Call{Env: []string{variable + "=1", logRacesTo(dir)}}.Run(t.Context(), "/proc/self/exe", "-test.run", t.Name())
	WantError(t, err, "signal: killed")
	WantError(t, races(dir), "WARNING: DATA RACE")
}

package failpoint_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/testbed"
)

func TestAProcessIsKilledAtTheNamedPointAndNoOther(t *testing.T) {
	if os.Getenv(failpoint.Variable) != "" {
		for _, point := range []failpoint.Point{"first", "second", "third"} {
			point.Reach()
			fmt.Println("passed", point)
		}
		return
	}
	out, err := command.Call{Env: []string{failpoint.Variable + "=second"}}.Run(t.Context(), "/proc/self/exe", "-test.run", t.Name())
	testbed.WantError(t, err, "signal: killed")
	testbed.WantEqual(t, "the output", strings.TrimSpace(string(out)), "passed first")
}

package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"

	"berth.io/berth/internal/testbed/guest"
)

// InGuest runs this program again in a fresh guest, and returns the results that it
// prints there as JSON. An argument that is an absolute path names a file to share.
func InGuest(ctx context.Context, args ...string) (results []Result, _ error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	g, err := guest.New(os.TempDir())
	if err != nil {
		return nil, err
	}
	defer g.Close()
	argv := append([]string{self}, args...)
	for i, arg := range argv {
		if strings.HasPrefix(arg, "/") {
			if argv[i], err = g.Share(arg); err != nil {
				return nil, err
			}
		}
	}
	if err := g.Boot(); err != nil {
		return nil, err
	}
	var out strings.Builder
	status, err := g.Run(ctx, guest.Command{Args: argv, Stdout: &out, Stderr: os.Stderr})
	if err == nil && status != 0 {
		err = fmt.Errorf("the guest's part exited with %d", status)
	}
	return results, errors.Join(err, json.Unmarshal([]byte(out.String()), &results))
}

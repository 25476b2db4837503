package testbed

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// raceLog is the stem of the race detector's files. It adds the id of the process.
const raceLog = "data-race"

// logRacesTo returns the variable that has the race detector write its reports in dir.
// An exit status would not do: tests kill daemons, and expect commands to fail.
func logRacesTo(dir string) string {
	return "GORACE=" + os.Getenv("GORACE") + " log_path=" + filepath.Join(dir, raceLog)
}

// races returns the reports in dir as an error, or nil if there are none.
func races(dir string) error {
	paths, err := filepath.Glob(filepath.Join(dir, raceLog+".*"))
	for _, path := range paths {
		report, failure := os.ReadFile(path)
		err = errors.Join(err, failure, fmt.Errorf("the race detector reported:\n%s", report))
	}
	return err
}

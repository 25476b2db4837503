package cli

import (
	"context"
	"errors"
	"fmt"
	"os"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/standalone"
)

// repairRoot repairs the ledger of this machine.
func (a *app) repairRoot(ctx context.Context, machine standalone.Machine) (repairs []model.Repair, err error) {
	if _, err := os.Stat(a.root); err != nil {
		return nil, badInput("there is no root to repair: %w", err)
	}
	if err := checkLabels(machine.Labels); err != nil {
		return nil, err
	}
	machine.Root = a.root
	if machine.Name, err = nodeName(machine.Name); err != nil {
		return nil, err
	}
	repairs, err = machine.Repair(ctx, a.progressLog())
	if errors.Is(err, durable.ErrLocked) {
		err = fmt.Errorf("a berth runs on %s: stop it first, or in a cluster run kubectl berth check --repair", a.root)
	}
	return repairs, err
}

// Checkup is what berth check prints as JSON or YAML.
type Checkup struct {
	Items    []model.Finding `json:"items"`
	Repaired []model.Repair  `json:"repaired,omitempty"`
}

// printCheckup says what was repaired and what is still wrong. It says the first
// even if the check then failed, and passes that failure on.
func (a *app) printCheckup(output format, result Checkup, sound string, failure error) (err error) {
	switch {
	case failure != nil && len(result.Repaired) == 0:
		return failure
	case !output.isTable():
		result.Items = append([]model.Finding{}, result.Items...)
		err = encode(a.stdout, output, result)
	default:
		for _, repair := range result.Repaired {
			fmt.Fprintln(a.stdout, printable(repair.Subject+": "+repair.Done))
		}
		type c = column[model.Finding]
		if len(result.Items) > 0 {
			err = list(a.stdout, output, result.Items,
				c{title: "SUBJECT", cell: func(f model.Finding) string { return f.Subject }},
				c{title: "PROBLEM", cell: func(f model.Finding) string { return f.Problem }},
			)
		} else if failure == nil {
			fmt.Fprintln(a.stdout, sound)
		}
	}
	if err = errors.Join(failure, err); err == nil && len(result.Items) > 0 {
		return exitStatus(exitFailed)
	}
	return err
}

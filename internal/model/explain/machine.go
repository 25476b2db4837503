package explain

import (
	"fmt"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/placement"
)

// Machine is the only node, where there is no cluster.
type Machine struct {
	Name     string
	Capacity placement.Node
	// Blank holds the blank disks that no Pool selects.
	Blank []Disk
}

// Disk is one that could add capacity.
type Disk struct {
	Path      string
	SizeBytes int64
}

func (d Disk) note() string {
	return fmt.Sprintf("%s (%s) is blank, and no Pool selects it", d.Path, units.Bytes(d.SizeBytes))
}

// Refused explains a pod that the machine has refused for that reason, given what
// it still asks of the pools. Where they have space, the reason is all there is to say.
func (m Machine) Refused(pod, reason string, request placement.Request) Report {
	n := needs{request: request}
	verdict := n.weigh(m.Capacity, func(*placement.Misfit) (notes []string) {
		for _, d := range m.Blank {
			notes = append(notes, d.note())
		}
		return few(notes)
	})
	if verdict.Node = m.Name; verdict.Fits {
		return Report{Summary: fmt.Sprintf("%s cannot start: %s.", pod, reason), Nodes: []Verdict{}}
	}
	return Report{Summary: fmt.Sprintf("%s needs %s. %s", pod, n, tally(0, 1)), Blocked: true, Nodes: []Verdict{verdict}}
}

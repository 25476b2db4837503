// Package explain says why a pod's storage fits no node, in bytes and
// disks. "berth why" and the controller's events share it. It never does I/O.
package explain

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
)

// Cluster looks objects up. Each function returns nil for one that does not exist.
type Cluster struct {
	Nodes func() []*corev1.Node
	// Storage and VolumesOn take a node's ID.
	Storage   func(id string) *v1alpha1.NodeStorage
	VolumesOn func(id string) []*v1alpha1.Volume
	Volume    func(name string) *v1alpha1.Volume
	// Volumes is called only for a claim that has a data source.
	Volumes func() []*v1alpha1.Volume
	// Claim takes a namespace, a slash and a name.
	Claim func(key string) *corev1.PersistentVolumeClaim
	Class func(name string) *storagev1.StorageClass
}

// Report is how a pod's storage fits a cluster.
type Report struct {
	// Summary says what the pod needs, and whether any node has it.
	Summary string `json:"summary"`
	// Blocked means that berth's storage alone keeps the pod from running.
	Blocked bool `json:"blocked"`
	// Nodes has those that fit first, and then the nearest misses.
	Nodes []Verdict `json:"items"`
}

// Verdict is how a pod's storage fits one node.
type Verdict struct {
	Node string `json:"node"`
	Fits bool   `json:"fits"`
	// FreeBytes is the space in the pool that falls short, or else in those that the pod uses.
	FreeBytes    *int64 `json:"freeBytes,omitempty"`
	MissingBytes int64  `json:"missingBytes,omitempty"`
	MissingDisks int    `json:"missingDisks,omitempty"`
	// Reason says why the storage does not fit.
	Reason string `json:"reason,omitempty"`
	// Notes say where the space has gone, and what would make more.
	Notes []string `json:"notes,omitempty"`

	// excluded means that the pod could not go there whatever the capacity.
	excluded bool
}

// Brief is the report in one line: its summary, and the nearest miss.
func (r Report) Brief() string {
	if !r.Blocked || len(r.Nodes) == 0 {
		return r.Summary
	}
	nearest := r.Nodes[0]
	return fmt.Sprintf("%s On %s: %s.", r.Summary, nearest.Node, strings.Join(append([]string{nearest.Reason}, nearest.Notes...), "; "))
}

// Pod explains a pod that has no node yet.
func Pod(pod *corev1.Pod, cluster Cluster) Report {
	n, err := needsOf(pod, cluster)
	if err != nil {
		return Report{Summary: fmt.Sprintf("%s cannot get its storage: %v.", pod.Name, err), Blocked: !errors.Is(err, errNoSuchObject), Nodes: []Verdict{}}
	}
	if n.empty() {
		return Report{Summary: pod.Name + " needs nothing of berth's.", Nodes: []Verdict{}}
	}
	report, fits, eligible := Report{Nodes: []Verdict{}}, 0, 0
	affinity := nodeaffinity.GetRequiredNodeAffinity(pod)
	for _, node := range cluster.Nodes() {
		verdict := Verdict{Reason: "the pod's node selector or affinity rules it out", excluded: true}
		if matches, _ := affinity.Match(node); matches { // The API server has validated the terms.
			verdict = n.judge(nodecapacity.NodeID(node), cluster)
			eligible++
		}
		if verdict.Node = node.Name; verdict.Fits {
			fits++
		}
		report.Nodes = append(report.Nodes, verdict)
	}
	slices.SortFunc(report.Nodes, func(a, b Verdict) int {
		return cmp.Or(cmp.Compare(a.distance(), b.distance()), cmp.Compare(a.Node, b.Node))
	})
	report.Blocked = fits == 0 && eligible > 0
	report.Summary = fmt.Sprintf("%s needs %s. %s", pod.Name, n, tally(fits, len(report.Nodes)))
	return report
}

func tally(fits, nodes int) string {
	switch {
	case nodes == 0:
		return "The cluster has no nodes."
	case nodes == 1 && fits == 0:
		return "The only node does not have it."
	case fits == 0:
		return fmt.Sprintf("None of %d nodes has it.", nodes)
	case fits == 1:
		return fmt.Sprintf("1 of %s has it.", units.Count(nodes, "node"))
	}
	return fmt.Sprintf("%d of %d nodes have it.", fits, nodes)
}

func (v Verdict) distance() int64 {
	const far = 1 << 62
	switch {
	case v.Fits:
		return 0
	case v.excluded:
		return far + 1
	}
	return cmp.Or(v.MissingBytes, int64(v.MissingDisks), far)
}

func (n needs) judge(id string, cluster Cluster) Verdict {
	if i := slices.IndexFunc(n.volumes, func(v *v1alpha1.Volume) bool { return v.Spec.Node != id }); i >= 0 {
		v := n.volumes[i]
		return Verdict{Reason: fmt.Sprintf("the volume of claim %s is on %s", v.Spec.ClaimName, v.Spec.Node), excluded: true}
	}
	storage := cluster.Storage(id)
	if len(n.pools()) == 0 {
		return Verdict{Fits: true}
	}
	if silence := nodecapacity.Silence(storage); silence != "" {
		return Verdict{Reason: silence}
	}
	volumes := cluster.VolumesOn(id)
	return n.weigh(nodecapacity.Capacity(storage, volumes), func(misfit *placement.Misfit) []string { return notes(misfit, storage, volumes) })
}

// weigh fits the needs into a node's capacity.
func (n needs) weigh(capacity placement.Node, notes func(*placement.Misfit) []string) Verdict {
	_, err := placement.Fit(capacity, n.request)
	verdict, pools := Verdict{Fits: err == nil}, n.pools()
	if misfit, ok := errors.AsType[*placement.Misfit](err); ok {
		verdict.Reason, verdict.MissingBytes, verdict.MissingDisks = misfit.Error(), misfit.MissingBytes, misfit.MissingDisks
		verdict.Notes, pools = notes(misfit), []string{misfit.Pool}
		if misfit.Unknown {
			return verdict
		}
	}
	verdict.FreeBytes = new(int64)
	for _, name := range pools {
		pool, _ := capacity.Pool(name)
		*verdict.FreeBytes += pool.FreeBytes()
	}
	return verdict
}

// Shortfall is what the node lacks, or empty if no amount would help.
func (v Verdict) Shortfall() string {
	switch {
	case v.MissingDisks > 0:
		return units.Count(v.MissingDisks, "disk")
	case v.MissingBytes > 0:
		return units.Bytes(v.MissingBytes)
	}
	return ""
}

// Machine is the only node, where there is no cluster.
type Machine struct {
	Name     string
	Capacity placement.Node
	// Idle holds the disks that no Pool selects, and that show no sign of use.
	Idle []Disk
}

// Disk is one that could add capacity.
type Disk struct {
	Path      string
	SizeBytes int64
}

func (d Disk) note() string {
	return fmt.Sprintf("%s (%s) looks idle, and no Pool selects it", d.Path, units.Bytes(d.SizeBytes))
}

// Refused explains a pod that the machine has refused for that reason, given what
// it still asks of the pools. Where they have space, the reason is all there is to say.
func (m Machine) Refused(pod, reason string, request placement.Request) Report {
	n := needs{request: request}
	verdict := n.weigh(m.Capacity, func(*placement.Misfit) (notes []string) {
		for _, d := range m.Idle {
			notes = append(notes, d.note())
		}
		return few(notes)
	})
	if verdict.Node = m.Name; verdict.Fits {
		return Report{Summary: fmt.Sprintf("%s cannot start: %s.", pod, reason), Nodes: []Verdict{}}
	}
	return Report{Summary: fmt.Sprintf("%s needs %s. %s", pod, n, tally(0, 1)), Blocked: true, Nodes: []Verdict{verdict}}
}

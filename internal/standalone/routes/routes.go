// Package routes declares what a standalone node serves on its control socket, for
// the node and the command line alike. It serves nothing itself.
package routes

import (
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone/store"
)

// The routes of a standalone node.
const (
	State       control.Route[control.Nothing, NodeState]         = "/state"
	Apply       control.Route[store.Items, Applied]               = "/apply"
	Await       control.Route[Wait, control.Nothing]              = "/await"
	Delete      control.Route[Deletion, []Outcome]                = "/delete"
	RunBackup   control.Route[*v1alpha1.Backup, *v1alpha1.Backup] = "/run-backup"
	EraseVolume control.Route[string, string]                     = "/erase-volume"
)

// NodeState is a standalone node at one moment.
type NodeState struct {
	Name       string
	Labels     map[string]string
	KubeletDir string
	// Cgroups says that its pods are in cgroups.
	Cgroups bool
	Objects store.Items
	// Leaving holds the pods that were deleted, and are still stopping.
	Leaving []*corev1.Pod
}

// Applied is the reply to Apply.
type Applied struct {
	Outcomes []Outcome
	Warnings []string
}

// Wait asks for an answer once these objects' pods are ready, or have ended.
type Wait struct{ Keys []manifest.Key }

// Deletion asks for objects to be deleted.
type Deletion struct {
	Keys []manifest.Key
	// GraceSeconds, if set, replaces the pods' own grace periods.
	GraceSeconds *int64
	// Source, if set, is the one that asks, and may not delete another's objects.
	Source string
	// Erase allows the claims among Keys to go, with their data.
	Erase bool
}

// Outcome is what became of one object.
type Outcome struct {
	Key manifest.Key
	// Done is such as "created".
	Done string
}

// NotFound is the outcome of deleting what does not exist.
const NotFound = "not found"

func (o Outcome) String() string { return o.Key.String() + " " + o.Done }

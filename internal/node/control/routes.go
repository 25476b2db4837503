package control

import (
	"context"
	"io"
	"net/http"
	"net/url"
	"path/filepath"
	"strconv"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/usage"
)

// AgentSocket returns where the agent of a root listens, alone or as part of a node.
func AgentSocket(root string) string { return filepath.Join(root, "agent.sock") }

const agentRoutes = "/agent/"

// The routes of an agent. A string names a disk, or for CancelJob a job.
const (
	Disks       Route[DiskQuery, DiskReport]  = agentRoutes + "disks"
	Who         Route[Nothing, Holdings]      = agentRoutes + "who"
	ConfirmDisk Route[string, Nothing]        = agentRoutes + "confirm"
	WipeDisk    Feed[string, WipeProgress]    = agentRoutes + "wipe"
	DrainDisk   Feed[DrainRequest, MoveEvent] = agentRoutes + "drain"
	CancelDrain Route[string, Nothing]        = agentRoutes + "undrain"
	Move        Feed[MoveRequest, MoveEvent]  = agentRoutes + "move"
	SettleCopy  Route[CopyRequest, Nothing]   = agentRoutes + "settle"
	Jobs        Route[Nothing, []model.Job]   = agentRoutes + "jobs"
	CancelJob   Route[string, Nothing]        = agentRoutes + "cancel"
	// ReserveDevice is for the node's own kubelet.
	ReserveDevice Route[PodDevice, Nothing] = agentRoutes + "reserve"
)

// PodDevice is a block device that a pod is to have as a local PersistentVolume.
type PodDevice struct {
	Pod    types.UID
	Number blockdev.Number
}

// DiskQuery asks about disks, and changes nothing.
type DiskQuery struct {
	// Names chooses the disks. The default is those that Pools select, or else all.
	Names []string
	// Pools are taken to be in force, beside those that are.
	Pools []v1alpha1.Pool
}

// DiskReport is the reply to Disks.
type DiskReport struct {
	Disks    []model.Disk
	Warnings []string
}

// Holdings is the reply to Who.
type Holdings struct {
	Items []usage.Holding
	// Gap says why the holders of some items are not named, or is empty.
	Gap string
}

// WipeProgress is how far a wipe has come.
type WipeProgress struct{ WipedBytes, SizeBytes int64 }

// MoveRequest asks for a volume to move to another pool, or follows the move that it has.
type MoveRequest struct {
	// Namespace and Claim name the volume, or else Volume does.
	Namespace, Claim, Volume string
	Pool                     string
	// BytesPerSecond is zero for no limit, or for the one that the move has.
	BytesPerSecond int64
	DryRun, Cancel bool
}

// DrainRequest asks for a disk to be emptied, into Pool if that is set.
type DrainRequest struct {
	Disk, Pool     string
	BytesPerSecond int64
}

// MoveEvent is news of a move or a drain. One of its texts is set.
type MoveEvent struct {
	// Doing is the work under way, and TotalBytes is zero if that has no known size.
	Doing                 string
	DoneBytes, TotalBytes int64
	// Outcome is a result, and Note anything else that is said once.
	Outcome, Note string
}

// CopyRequest asks for a copy that a move has left to be kept, or else discarded, provided that it still has that role.
type CopyRequest struct {
	Name string
	Role model.Role
	Keep bool
}

// Container is a container, as reached through its kubelet.
type Container struct {
	Kubelet              kubeletdir.Dir
	Namespace, Pod, Name string
}

func (c Container) url(verb string, query url.Values) *url.URL {
	return &url.URL{Scheme: "http", Host: "kubelet", Path: "/" + verb + "/" + c.Namespace + "/" + c.Pod + "/" + c.Name, RawQuery: query.Encode()}
}

// LogOptions chooses a part of a container's log.
type LogOptions struct {
	Follow, Timestamps, Previous bool
	// Attempt names a run by its restart count.
	Attempt, TailLines, SinceSeconds *int64
}

// Log opens the container's log.
func (c Container) Log(ctx context.Context, o LogOptions) (io.ReadCloser, error) {
	query := url.Values{
		"follow": {strconv.FormatBool(o.Follow)}, "timestamps": {strconv.FormatBool(o.Timestamps)}, "previous": {strconv.FormatBool(o.Previous)},
	}
	for name, count := range map[string]*int64{"attempt": o.Attempt, "tailLines": o.TailLines, "sinceSeconds": o.SinceSeconds} {
		if count != nil {
			query.Set(name, strconv.FormatInt(*count, 10))
		}
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, c.url("containerLogs", query).String(), nil)
	if err != nil {
		return nil, err
	}
	response, err := socket.HTTPTransport(c.Kubelet.APISocket()).RoundTrip(request)
	if err != nil {
		return nil, err
	}
	return bodyOf(response)
}

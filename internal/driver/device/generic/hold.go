package generic

import (
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
)

// opticalMajor is that of CD drives. One that is held open cannot eject, and its number never means a disk.
const opticalMajor = 11

// numbers returns the block devices that a container can use through the files.
func (g guard) numbers(files []File) (numbers []blockdev.Number) {
	for _, f := range files {
		nodes := []string{f.HostPath}
		// A mounted directory shows whatever nodes come and go, so it gives no number to keep.
		if !f.Mount {
			nodes = g.nodes(f)
		}
		for _, node := range nodes {
			for _, number := range g.opened(node) {
				if number.Major != opticalMajor && !slices.Contains(numbers, number) && !g.IsGuard(number) {
					numbers = append(numbers, number)
				}
			}
		}
	}
	return numbers
}

// Numbers returns the block devices of this machine that a container can use through the files.
func Numbers(files []File) []blockdev.Number {
	return guard{host: host{blockdev.Machine}}.numbers(files)
}

// Granted returns, by pod, what the kubelet with that plugin directory has given
// out of the devices that are configured by path or USB id, whatever the configuration is now.
func Granted(pluginDirectory string) (map[types.UID][]File, error) {
	grants, err := checkpoint.Read(pluginDirectory)
	files := map[types.UID][]File{}
	for _, grant := range grants {
		if grant.ByPath() {
			files[grant.Pod] = append(files[grant.Pod], filesOf(grant)...)
		}
	}
	return files, err
}

func filesOf(grant checkpoint.Grant) (files []File) {
	for _, device := range grant.Response.GetDevices() {
		files = append(files, File{HostPath: device.GetHostPath()})
	}
	for _, mount := range grant.Response.GetMounts() {
		files = append(files, File{HostPath: mount.GetHostPath(), Mount: true})
	}
	return files
}

// preStart holds a starting container's block devices for its pod.
func (p *plugin) preStart(ctx context.Context, ids []string) error {
	var files []File
	for _, id := range ids {
		b, _ := p.bundle(id)
		files = append(files, b.files...)
	}
	numbers := p.guard.numbers(files)
	if len(numbers) == 0 || p.guard.hold == nil {
		return p.check(ids)
	}
	grants, err := checkpoint.Read(p.dir)
	if err != nil {
		return status.Errorf(codes.FailedPrecondition, "cannot tell which pod is starting: %v", err)
	}
	grants = slices.DeleteFunc(grants, func(g checkpoint.Grant) bool {
		return g.Resource != p.resource || !slices.ContainsFunc(g.Devices.IDs(), func(id string) bool { return slices.Contains(ids, id) })
	})
	if len(grants) == 0 {
		return status.Errorf(codes.FailedPrecondition, "the kubelet's checkpoint gives %v of %s to no pod", ids, p.resource)
	}
	for _, grant := range grants {
		if err := p.guard.hold(ctx, grant.Pod, numbers, func() error { return p.check(ids) }); err != nil {
			return err
		}
	}
	return nil
}

package standalone

import (
	"context"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/explain"
	"berth.io/berth/internal/standalone/store"
)

// Why explains a stored pod that the node has marked as unschedulable. It changes nothing.
func (m Machine) Why(ctx context.Context, pod *corev1.Pod, stored store.Objects) (explain.Report, error) {
	p, view, err := m.newPlacer(ctx, stored, stored)
	if err != nil {
		return explain.Report{}, err
	}
	here := explain.Machine{Name: m.Name, Capacity: p.capacity}
	for _, d := range view.Unselected() {
		// One that has just been pulled is no help either.
		if disks, err := view.Disks(ctx, d.Path); err == nil && disks[0].State == model.DiskFree {
			here.Blank = append(here.Blank, explain.Disk{Path: d.Path, SizeBytes: d.SizeBytes})
		}
	}
	// The node has met any fault in the request too, and its message tells of it.
	request, _ := p.podRequest(pod)
	return here.Refused(pod.Name, pod.Status.Message, request), nil
}

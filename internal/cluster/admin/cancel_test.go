package admin

import (
	"errors"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/fakeapi"
)

// must is for calls that only a broken test bed fails.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func addNode(t *testing.T, client *kube.Client, id string, ready metav1.ConditionStatus, listed ...v1alpha1.JobStatus) *v1alpha1.NodeStorage {
	node := &v1alpha1.NodeStorage{ObjectMeta: metav1.ObjectMeta{Name: id}, Status: v1alpha1.NodeStorageStatus{Jobs: listed}}
	nodecapacity.SetReady(&node.Status, ready, "Test", "its agent has stopped")
	return must(client.NodeStorages.Create(t.Context(), node))
}

func TestACancellationThatCannotBeMadeSaysWhy(t *testing.T) {
	client, wipe := fakeapi.New(t), v1alpha1.JobStatus{ID: "wipe-1", Kind: "Wipe", Subject: "disk d"}
	addNode(t, client, "a", metav1.ConditionTrue, wipe, v1alpha1.JobStatus{ID: "clone-1", Kind: "Clone", Cancellable: true})
	addNode(t, client, "b", metav1.ConditionFalse, wipe, v1alpha1.JobStatus{ID: "clone-2", Kind: "Clone", Cancellable: true})
	for _, c := range []struct {
		node, id, want string
		class          error
	}{
		{"", "clone-9", "it may have ended", model.ErrNotFound},
		{"b", "clone-1", "it may have ended", model.ErrNotFound},
		{"", "clone-1", "it has ended", model.ErrNotFound},
		{"", "wipe-1", "both have a job wipe-1; give --node", model.ErrInvalid},
		{"a", "wipe-1", "disk d is not safe to use", model.ErrInvalid},
		{"", "clone-2", `node "b": its agent has stopped`, nil},
	} {
		if err := CancelJob(t.Context(), client, c.node, c.id); err == nil || !strings.Contains(err.Error(), c.want) || c.class != nil && !errors.Is(err, c.class) {
			t.Errorf("%s on node %q: got %v, want %q", c.id, c.node, err, c.want)
		}
	}
}

func TestACopyCountsAsCancelledOnlyOnceItsAgentSaysSo(t *testing.T) {
	id := jobs.ID(model.JobRestore, "v")
	// With no phase the agent goes silent.
	for phase, want := range map[v1alpha1.VolumePhase]string{v1alpha1.VolumeRefused: "", v1alpha1.VolumeReady: "has finished", "": "when it returns"} {
		client, ctx := fakeapi.New(t), t.Context()
		node := addNode(t, client, "a", metav1.ConditionTrue, v1alpha1.JobStatus{ID: id, Kind: "Restore", Cancellable: true})
		v := must(client.Volumes.Create(ctx, &v1alpha1.Volume{ObjectMeta: metav1.ObjectMeta{Name: "v"}, Spec: v1alpha1.VolumeSpec{Node: "a"}, Status: v1alpha1.VolumeStatus{Phase: v1alpha1.VolumePending}}))
		result := make(chan error, 1)
		go func() { result <- CancelJob(ctx, client, "", id) }()
		testbed.Eventually(t, func() error {
			if v = must(client.Volumes.Get(ctx, "v")); !v.Spec.Cancelled {
				return errors.New("the Volume is not cancelled")
			}
			return nil
		})
		if v.Status.Phase = phase; phase != "" {
			must(client.Volumes.UpdateStatus(ctx, v))
		} else {
			nodecapacity.SetReady(&node.Status, metav1.ConditionUnknown, "Silent", "it is silent")
			must(client.NodeStorages.UpdateStatus(ctx, node))
		}
		if err := <-result; (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("with the phase %q: got %v, want %q", phase, err, want)
		}
	}
}

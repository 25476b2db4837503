package podresources_test

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/podresources"
)

func serve(t *testing.T, path string, provider podresources.Provider) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	served := make(chan error)
	go func() { served <- podresources.NewServer(provider).Serve(ctx, path) }()
	testbed.Eventually(t, func() error {
		if !socket.Live(ctx, path) {
			return errors.New("not listening")
		}
		return nil
	})
	return func() {
		cancel()
		if err := <-served; err != nil {
			t.Error(err)
		}
	}
}

func TestGetFindsAPodByNamespaceAndName(t *testing.T) {
	path := filepath.Join(t.TempDir(), strings.Repeat("a long name ", 10), "kubelet.sock")
	defer serve(t, path, oneDisk{})()
	client := podresources.NewClient(path)
	if pod, err := client.Get(t.Context(), "default", "db-0"); err != nil || pod.Containers[0].Name != "db" {
		t.Errorf("got %v, %v", pod, err)
	}
	if _, err := client.Get(t.Context(), "other", "db-0"); !errors.Is(err, podresources.ErrNotFound) {
		t.Errorf("got %v", err)
	}
}

func TestAClientOutlivesItsKubelet(t *testing.T) {
	path := filepath.Join(t.TempDir(), "kubelet.sock")
	client := podresources.NewClient(path)
	for range 3 {
		_, err := client.Get(t.Context(), "default", "db-0")
		if err == nil || errors.Is(err, podresources.ErrNotFound) || !strings.Contains(err.Error(), path) {
			t.Fatalf("with no kubelet: got %v", err)
		}
		stop := serve(t, path, oneDisk{})
		pods, err := client.List(t.Context())
		stop()
		if err != nil || len(pods) != 1 {
			t.Fatalf("got %v, %v", pods, err)
		}
	}
}

type manyDevices struct{ oneDisk }

func (manyDevices) AllocatableResources() *podresourcesapi.AllocatableResourcesResponse {
	ids := slices.Repeat([]string{strings.Repeat("x", 63)}, 300_000)
	return &podresourcesapi.AllocatableResourcesResponse{Devices: []*podresourcesapi.ContainerDevices{{DeviceIds: ids}}}
}

func TestRepliesMayPassTheDefaultLimitOfGRPC(t *testing.T) {
	path := filepath.Join(t.TempDir(), "kubelet.sock")
	defer serve(t, path, manyDevices{})()
	got, err := podresources.NewClient(path).GetAllocatableResources(t.Context())
	if err != nil || len(got.Devices[0].DeviceIds) != 300_000 {
		t.Errorf("got %v", err)
	}
}

// tooMuch answers with just over 256 MiB, and counts how often.
type tooMuch struct {
	oneDisk
	asked atomic.Int32
}

func (p *tooMuch) PodResources() []*podresourcesapi.PodResources {
	p.asked.Add(1)
	return slices.Repeat([]*podresourcesapi.PodResources{{Name: strings.Repeat("x", 1<<20)}}, 256)
}

func TestAReplyOver256MiBIsRefusedAndNotAskedForAgain(t *testing.T) {
	path, provider := filepath.Join(t.TempDir(), "kubelet.sock"), new(tooMuch)
	defer serve(t, path, provider)()
	_, err := podresources.NewClient(path).List(t.Context())
	if limit := fmt.Sprint("vs. ", 256<<20); !strings.Contains(fmt.Sprint(err), limit) || provider.asked.Load() != 1 {
		t.Errorf("after %d calls: got %v, want an error with %q", provider.asked.Load(), err, limit)
	}
}

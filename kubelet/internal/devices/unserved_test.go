package devices

import (
	"errors"
	"log/slog"
	"path/filepath"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/kubelet/internal/registry"
)

func TestOnlyAResourceThatNeverHadAPluginIsSkipped(t *testing.T) {
	dir := t.TempDir()
	start := func(inCluster bool, ago time.Duration) *Manager {
		m, err := New(Config{Dir: dir, SkipUnserved: inCluster, OnChange: func() {}, Log: slog.New(slog.DiscardHandler)})
		if err != nil {
			t.Fatal(err)
		}
		m.began = time.Now().Add(-ago)
		return m
	}
	first := start(true, 0)
	gpu := registry.Plugin{Name: "example.com/gpu", Socket: "gpu", Endpoint: filepath.Join(dir, "gpu"), Versions: []string{"v1beta1"}}
	if err := first.Register(t.Context(), gpu); err != nil {
		t.Fatal(err)
	}
	first.Deregister(gpu)

	for name, c := range map[string]struct {
		manager           *Manager
		resource, version string
		want              error
	}{
		"no plugin ever":      {start(true, time.Hour), "example.com/dongle", "1", nil},
		"its plugin is away":  {start(true, time.Hour), "example.com/gpu", "1", ErrNoPlugin},
		"just after a start":  {start(true, -time.Hour), "example.com/dongle", "1", ErrNoPlugin},
		"one of berth's":      {start(true, time.Hour), "disk.berth.io/fast", "1", ErrNoPlugin},
		"a static pod":        {start(true, time.Hour), "example.com/dongle", "", ErrNoPlugin},
		"outside any cluster": {start(false, time.Hour), "example.com/dongle", "1", ErrNoPlugin},
	} {
		container := corev1.Container{Name: "c", Resources: corev1.ResourceRequirements{
			Limits: corev1.ResourceList{corev1.ResourceName(c.resource): resource.MustParse("1")},
		}}
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "a", ResourceVersion: c.version}, Spec: corev1.PodSpec{Containers: []corev1.Container{container}}}
		err := c.manager.Allocate(t.Context(), pod, Near{})
		if err == nil {
			_, err = c.manager.Prepare(t.Context(), pod, &container)
		}
		if !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}

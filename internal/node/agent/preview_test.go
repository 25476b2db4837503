//go:build root

package agent_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/storage"
)

// previewCapacity looks at a root as berth run --dry-run does.
func previewCapacity(ctx context.Context, root string, pools []v1alpha1.Pool) (placement.Node, error) {
	view, err := storage.LookOrEmpty(ctx, storage.Config{Root: root})
	if err == nil {
		view, err = view.Preview(ctx, pools)
	}
	if err != nil {
		return placement.Node{}, err
	}
	return view.Capacity(), nil
}

func TestAPlainUserCanPreviewARootThatIsNotTheirs(t *testing.T) {
	const nobody = 65534
	n := newNode(t)
	n.filePool("64Mi")
	n.stop()
	check(t, syscall.Seteuid(nobody))
	capacity, err := previewCapacity(t.Context(), n.config.Root, []v1alpha1.Pool{filePool(filepath.Join(n.config.Root, "storage", "pool"), "32Mi")})
	_, refusal := agent.Volumes(t.Context(), n.config.Root)
	check(t, errors.Join(syscall.Seteuid(0), err))
	if capacity.Pools[0].FreeBytes() != 32*units.Mi || !errors.Is(refusal, os.ErrPermission) {
		t.Errorf("the space is %+v, and listing volumes gives %v", capacity, refusal)
	}
}

func TestPreviewingARootChangesNothing(t *testing.T) {
	root := filepath.Join(t.TempDir(), "absent")
	capacity := must(previewCapacity(t.Context(), root, []v1alpha1.Pool{filePool(filepath.Join(root, "pool"), "64Mi")}))
	volumes, findings := must(agent.Volumes(t.Context(), root)), must(agent.Check(t.Context(), root))
	if _, err := os.Lstat(root); err == nil || capacity.Pools[0].FreeBytes() != 64*units.Mi || len(volumes)+len(findings) > 0 {
		t.Errorf("root: %v; space %+v, volumes %v, findings %v", err, capacity, volumes, findings)
	}

	n := newNode(t)
	n.filePool("64Mi")
	n.create("v", "", 24*units.Mi)
	if free := must(previewCapacity(t.Context(), n.config.Root, nil)).Pools[0].FreeBytes(); free != 40*units.Mi {
		t.Errorf("beside a running agent the preview has %d bytes free", free)
	}
}

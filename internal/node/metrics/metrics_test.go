package metrics_test

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model/usage"
	"berth.io/berth/internal/node/metrics"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/report"
	"berth.io/berth/internal/testbed/sysfstree"
)

func TestWipesAndMissingDisksShowWithoutAProbe(t *testing.T) {
	tree, root := sysfstree.New(t), t.TempDir()
	tree.Virtio(sysfstree.Disk{Name: "vda", Serial: "A"})
	inv := inventory.New(inventory.Options{Sys: tree.Sys, Dev: tree.Dev, Proc: tree.Proc, Inspect: func(context.Context, inventory.Disk) inventory.Verdict {
		t.Error("a disk was probed")
		return inventory.Verdict{}
	}})
	snapshot, err := inv.Scan()
	if err != nil {
		t.Fatal(err)
	}
	state := ledger.NewState()
	state.PutDisk(ledger.Disk{ID: snapshot.Disks[0].ID, SizeBytes: 1 << 30, Content: ledger.Wiping, WipedBytes: 4096})
	state.PutDisk(ledger.Disk{ID: "wwid:away", SizeBytes: 512, Content: ledger.Used})
	if err := errors.Join(os.Mkdir(filepath.Join(root, "storage"), 0o700), ledger.Create(filepath.Join(root, "storage", "ledger.db"), state)); err != nil {
		t.Fatal(err)
	}
	view, err := storage.Look(t.Context(), storage.Config{Root: root, Inventory: inv})
	if err != nil {
		t.Fatal(err)
	}
	page := httptest.NewRecorder()
	metrics.Handler(metrics.Node{
		View:        func() *report.View { return view },
		FindHolders: func(context.Context, *usage.Facts) error { return nil },
	}, slog.Default()).ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	for _, want := range []string{`pool="",state="Wiping"} 1`, `pool=""} 4096`, `disk="wwid:away",pool="",state="Missing"} 1`} {
		if !strings.Contains(page.Body.String(), want) {
			t.Errorf("%s is missing from:\n%s", want, page.Body)
		}
	}
}

//go:build root

package joined

import (
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/node/supervisor"
	"berth.io/berth/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestAJoinedNodeGivesUpItsReserveToStartOnAFullRoot(t *testing.T) {
	c := Config{Root: t.TempDir()}
	c.Kubelet.Logger, c.Kubelet.KubeletDir = slog.New(slog.DiscardHandler), t.TempDir()
	if err := unix.Mount("tmpfs", c.Root, "tmpfs", 0, "size=40m"); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Unmount(c.Root, 0) })
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	c.keepReserve(ended)
	if err := os.WriteFile(filepath.Join(c.Root, "hog"), make([]byte, 40*units.Mi), 0o600); !supervisor.IsFull(err) {
		t.Fatalf("filling the root gave %v", err)
	}
	if err := Run(ended, c); err != nil || !supervisor.HasSpace(c.Root, supervisor.StartPieces, supervisor.PieceBytes) {
		t.Errorf("the start made no space (%v)", err)
	}
}

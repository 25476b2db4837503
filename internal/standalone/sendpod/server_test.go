package sendpod

import (
	"context"
	"path/filepath"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"berth.io/berth/api/podconfig"
	"berth.io/berth/internal/base/socket"
)

func TestAMessageOver64MiBIsNotRead(t *testing.T) {
	// framing is the tag and the length that come before the Yaml.
	const limit, framing = 64 << 20, 5
	path, served := filepath.Join(t.TempDir(), "sendpod.sock"), make(chan error)
	go func() { served <- Serve(t.Context(), path, TCP{}, func(context.Context, Request) error { return nil }) }()
	t.Cleanup(func() {
		if err := <-served; err != nil {
			t.Error(err)
		}
	})
	conn, err := socket.GRPC(path)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	for size, want := range map[int]codes.Code{limit: codes.InvalidArgument, limit + 1: codes.ResourceExhausted} {
		info := &podconfig.PodInfo{Yaml: make([]byte, size-framing)}
		if _, err := podconfig.NewPodConfigurationClient(conn).SendPod(t.Context(), info, grpc.WaitForReady(true)); status.Code(err) != want {
			t.Errorf("%d bytes get %v, want %v", size, err, want)
		}
	}
}

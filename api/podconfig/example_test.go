package podconfig_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"
	"path/filepath"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"berth.io/berth/api/podconfig"
)

// printer stands for berth node, which listens at sendpod.sock under its root.
type printer struct {
	podconfig.UnimplementedPodConfigurationServer
}

func (printer) SendPod(_ context.Context, info *podconfig.PodInfo) (*podconfig.Empty, error) {
	fmt.Printf("%s sent operation %d: %s\n", info.Source, info.Operation, info.Yaml)
	return new(podconfig.Empty), nil
}

func Example() {
	dir, err := os.MkdirTemp("", "podconfig")
	check(err)
	defer os.RemoveAll(dir)
	listener, err := net.Listen("unix", filepath.Join(dir, "sendpod.sock"))
	check(err)
	server := grpc.NewServer()
	podconfig.RegisterPodConfigurationServer(server, printer{})
	go func() { check(server.Serve(listener)) }()
	defer server.Stop()

	conn, err := grpc.NewClient("unix:"+listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(err)
	defer conn.Close()
	_, err = podconfig.NewPodConfigurationClient(conn).SendPod(context.Background(), &podconfig.PodInfo{
		Source: "example", Operation: 2, Yaml: []byte("metadata: {name: web}"),
	})
	check(err)
	// Output: example sent operation 2: metadata: {name: web}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

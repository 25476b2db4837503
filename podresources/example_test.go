package podresources_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"time"

	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"berth.io/berth/podresources"
)

// oneDisk is a node whose only disk is held by db-0.
type oneDisk struct{}

func (oneDisk) AllocatableResources() *podresourcesapi.AllocatableResourcesResponse {
	return &podresourcesapi.AllocatableResourcesResponse{
		Devices: []*podresourcesapi.ContainerDevices{{ResourceName: "disk.berth.io/raw", DeviceIds: []string{"wwn-0x5000"}}},
	}
}

func (n oneDisk) PodResources() []*podresourcesapi.PodResources {
	return []*podresourcesapi.PodResources{{
		Namespace:  "default",
		Name:       "db-0",
		Containers: []*podresourcesapi.ContainerResources{{Name: "db", Devices: n.AllocatableResources().Devices}},
	}}
}

func Example() {
	dir, err := os.MkdirTemp("", "pod-resources")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	socket := filepath.Join(dir, "kubelet.sock")

	ctx, stop := context.WithTimeout(context.Background(), time.Minute)
	served := make(chan error)
	go func() { served <- podresources.NewServer(oneDisk{}).Serve(ctx, socket) }()

	client := podresources.NewClient(socket)
	pods, err := client.List(ctx)
	for err != nil && ctx.Err() == nil { // The server may not be up yet.
		time.Sleep(10 * time.Millisecond)
		pods, err = client.List(ctx)
	}
	for _, pod := range pods {
		for _, container := range pod.Containers {
			for _, held := range container.Devices {
				fmt.Println(pod.Name, container.Name, held.ResourceName, held.DeviceIds)
			}
		}
	}

	stop()
	fmt.Println(<-served)
	// Output:
	// db-0 db disk.berth.io/raw [wwn-0x5000]
	// <nil>
}

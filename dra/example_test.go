package dra_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/dra"
)

// Reading inline parameters needs no server. With one, call Run, or Allocate.
func Example() {
	dir, err := os.MkdirTemp("", "dra")
	if err != nil {
		log.Panic(err)
	}
	defer os.RemoveAll(dir)
	kubeconfig := filepath.Join(dir, "kubeconfig")
	err = os.WriteFile(kubeconfig, []byte(`{
		"apiVersion": "v1", "kind": "Config", "current-context": "example",
		"clusters": [{"name": "example", "cluster": {"server": "https://cluster.invalid"}}],
		"contexts": [{"name": "example", "context": {"cluster": "example"}}]}`), 0o600)
	if err != nil {
		log.Panic(err)
	}
	controller, err := dra.New(kubeconfig)
	if err != nil {
		log.Panic(err)
	}

	for _, fields := range []string{`"fsType": "xfs", "mountPath": "/data"`, `"afterUse": "Keep"`} {
		class := new(resourceapi.DeviceClass)
		class.Name = "scratch"
		class.Spec.Config = []resourceapi.DeviceClassConfiguration{{DeviceConfiguration: resourceapi.DeviceConfiguration{
			Opaque: &resourceapi.OpaqueDeviceConfiguration{
				Driver:     v1alpha1.DRADriverName,
				Parameters: runtime.RawExtension{Raw: []byte(`{"apiVersion": "berth.io/v1alpha1", "kind": "DeviceParameters", ` + fields + `}`)},
			},
		}}}
		if parameters, err := controller.GetClassParameters(context.Background(), class); err != nil {
			fmt.Println(err)
		} else {
			fmt.Println(parameters.FSType, "at", parameters.MountPath)
		}
	}
	// Output:
	// xfs at /data
	// DeviceClass "scratch": invalid DeviceParameters: unknown field "afterUse"; only the Pool says what happens to a disk after use
}

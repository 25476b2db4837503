package deviceplugin_test

import (
	"fmt"
	"log"
	"os"
	"path/filepath"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/deviceplugin"
)

func Example() {
	dir, err := os.MkdirTemp("", "device-plugins")
	if err != nil {
		log.Fatal(err)
	}

	// No kubelet serves this directory. The plugin registers as soon as one does.
	plugin := deviceplugin.NewFuseDevicePlugin(5000, deviceplugin.WithPluginDirectory(dir))
	if err := plugin.Serve(); err != nil {
		log.Fatal(err)
	}
	info, err := os.Stat(filepath.Join(dir, filepath.Base(deviceplugin.FuseServerSock)))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("listening on", info.Name())

	fmt.Println(plugin.Stop(), os.Remove(dir))
	// Output:
	// listening on berth-fuse.sock
	// <nil> <nil>
}

func ExampleNewBlockDevicePlugin() {
	dir, err := os.MkdirTemp("", "berth")
	if err != nil {
		log.Fatal(err)
	}

	// Pods ask for disk.berth.io/raw. Link a blank disk into the directory to offer it.
	plugin, err := deviceplugin.NewBlockDevicePlugin(
		deviceplugin.WithRoot(filepath.Join(dir, "root")),
		deviceplugin.WithPluginDirectory(filepath.Join(dir, "kubelet", "device-plugins")),
		deviceplugin.WithPool(v1alpha1.Pool{
			ObjectMeta: metav1.ObjectMeta{Name: "raw"},
			Spec: v1alpha1.PoolSpec{
				Disks: &v1alpha1.DiskSelector{Paths: []string{filepath.Join(dir, "disk-*")}},
				Whole: &v1alpha1.WholePool{Via: []v1alpha1.Door{v1alpha1.DoorDevicePlugin}, AfterUse: v1alpha1.AfterUseWipe},
			},
		}))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(plugin.Serve(), plugin.Stop(), os.RemoveAll(dir))
	// Output: <nil> <nil> <nil>
}

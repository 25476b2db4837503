package deviceplugin_test

import (
	"fmt"
	"log"
	"os"
	"path/filepath"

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

//go:build root

package agent_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/testbed"
)

func readOnlyMany(fsType string) *spec.VolumeCapability {
	c := capability(fsType)
	c.AccessMode.Mode = spec.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
	return c
}

func TestARestoredSnapshotIsReadOnlyHoweverItIsMounted(t *testing.T) {
	for _, fsType := range filesystems {
		t.Run(fsType, func(t *testing.T) {
			n := newNode(t)
			n.filePool("2Gi")
			source := n.create("source", fsType, 32*units.Mi)
			check(t, os.WriteFile(dataPath(source, n.mount(source)), []byte("first"), 0o600))
			must(n.snapshot("snapshot", source))
			request := &spec.CreateVolumeRequest{
				Name: "restored", CapacityRange: &spec.CapacityRange{RequiredBytes: 2 * source.SizeBytes}, Parameters: map[string]string{"pool": "p"},
				VolumeCapabilities: []*spec.VolumeCapability{readOnlyMany(fsType)},
			}
			_, err := n.CreateVolume(t.Context(), request)
			wantRefusal(t, err, codes.InvalidArgument, "needs a data source")
			request.VolumeContentSource = &spec.VolumeContentSource{Type: &spec.VolumeContentSource_Snapshot{Snapshot: &spec.VolumeContentSource_SnapshotSource{SnapshotId: "snapshot"}}}
			must(n.CreateVolume(t.Context(), request))
			v := must(n.Volumes.Get("restored"))

			for range 2 {
				must(n.NodeStageVolume(t.Context(), &spec.NodeStageVolumeRequest{VolumeId: v.Name, StagingTargetPath: n.staging(v), VolumeCapability: readOnlyMany(fsType)}))
				must(n.NodePublishVolume(t.Context(), &spec.NodePublishVolumeRequest{
					VolumeId: v.Name, StagingTargetPath: n.staging(v), TargetPath: n.target(v), VolumeCapability: readOnlyMany(fsType),
				}))
			}
			testbed.WantEqual(t, "the data", string(must(os.ReadFile(dataPath(v, n.target(v))))), "first")
			// As a runtime does for a container that has not asked for a read-only mount.
			check(t, unix.Mount("", n.target(v), "", unix.MS_BIND|unix.MS_REMOUNT, ""))
			for _, dir := range []string{n.target(v), n.staging(v)} {
				if err := os.WriteFile(filepath.Join(dir, "new"), nil, 0o600); !errors.Is(err, unix.EROFS) {
					t.Errorf("a write in %s gave %v", dir, err)
				}
			}
			n.wantData(must(n.copyOf(v, "clone", fsType, v.SizeBytes)), "first")
			n.unmount(v)
			n.unmount(source)

			request.VolumeCapabilities[0] = readOnlyMany("")
			_, err = n.CreateVolume(t.Context(), request)
			wantRefusal(t, err, codes.InvalidArgument, "raw block volume cannot be ReadOnlyMany")
		})
	}
}

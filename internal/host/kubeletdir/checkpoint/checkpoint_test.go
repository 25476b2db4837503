package checkpoint

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/testing/protocmp"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
)

func TestACheckpointPastTheLimitIsRefused(t *testing.T) {
	if _, _, err := decode(make([]byte, maxSize+1)); err == nil || !strings.Contains(err.Error(), "larger than 256 MiB") {
		t.Errorf("got %v", err)
	}
}

func FuzzWhatIsReadCanBeWrittenBack(f *testing.F) {
	dir := f.TempDir()
	err := Write(dir, []Grant{
		{"p", "app", "example.com/disk", DevicesPerNUMA{0: {"a"}, 1: {"a", "b"}}, &pluginapi.ContainerAllocateResponse{Envs: map[string]string{"A": "1"}}},
		{"q", "app", "example.com/disk", DevicesPerNUMA{NoNUMANode: {"c"}}, new(pluginapi.ContainerAllocateResponse)},
	})
	if err != nil {
		f.Fatal(err)
	}
	seed, _ := os.ReadFile(filepath.Join(dir, FileName))
	if grants, _, err := decode(seed); err != nil || len(grants) != 2 {
		f.Fatalf("read back %v, %v", grants, err)
	}
	f.Add(seed)
	f.Add([]byte(`{"Data":{"PodDeviceEntries":[{}]},"Checksum":1}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		want, _, err := decode(data)
		if err != nil {
			return
		}
		dir := t.TempDir()
		if err := Write(dir, want); err != nil {
			t.Fatal(err)
		}
		got, err := Read(dir)
		if diff := cmp.Diff(want, got, protocmp.Transform()); err != nil || diff != "" {
			t.Fatal(err, diff)
		}
	})
}

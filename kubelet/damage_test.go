package kubelet_test

import (
	"os"
	"path/filepath"
	"testing"

	"k8s.io/client-go/util/cert"

	"berth.io/berth/kubelet"
)

func TestEachDamagedFileIsFoundAndRepaired(t *testing.T) {
	certificate, key, err := cert.GenerateSelfSignedCertKey("node", nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	for _, file := range []struct {
		name, content string
		restored      bool
	}{
		{"numa.json", `{"version":1,"pods":{"u":{"cpus":[1]}}}`, true},
		{"resource-claims/u.json", `[{"uid":"c"}]`, true},
		{"static-pods.json", `{"/a.yaml":[{}]}`, true},
		{"pki/kubelet-client-current.pem", string(certificate) + string(key), true},
		{"pods/u/pod.json", `{"metadata":{"uid":"u"}}`, false},
		{"pods/u/volumes/kubernetes.io~csi/v/vol_data.json", `{"version":1}`, false},
		{"cluster/secrets/_default/s", `{"data":{}}`, false},
	} {
		for _, damaged := range []string{"", file.content[:len(file.content)/2], "\x00\xffgarbled"} {
			dir := t.TempDir()
			path := filepath.Join(dir, file.name)
			write := func(content string) {
				_ = os.MkdirAll(filepath.Dir(path), 0o700)
				if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
					t.Fatal(err)
				}
			}
			write(file.content)
			if done, err := kubelet.RepairFiles(dir); len(done) > 0 || err != nil {
				t.Errorf("a sound %s: %v, %v", file.name, done, err)
			}
			write(damaged)
			found := kubelet.CheckFiles(dir)
			done, err := kubelet.RepairFiles(dir)
			kept, _ := os.ReadDir(filepath.Join(dir, "damaged"))
			if len(found) != 1 || len(done) != 1 || err != nil || len(kept) != 1 || len(kubelet.CheckFiles(dir)) > 0 {
				t.Errorf("%s as %q: found %v, did %v, kept %v, error %v", file.name, damaged, found, done, kept, err)
			}
			if now, _ := os.ReadFile(path); file.restored != (string(now) == file.content) {
				t.Errorf("%s as %q now holds %q", file.name, damaged, now)
			}
		}
	}
}

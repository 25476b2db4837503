package chart_test

import (
	"os/exec"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/testbed"
)

func poolValues(size string) string {
	return "pools: [{name: fast, spec: {file: {directory: /srv/pool, size: " + size + "}}}]\nstorageClasses: [{name: fast, pool: fast}]"
}

func TestARollbackKeepsThePoolsAndClasses(t *testing.T) {
	c := startCluster(t)
	api := must(kube.New(c.plane.Admin(t)))
	rollBack := func(revision string) {
		t.Helper()
		cmd := exec.Command(testbed.Built(t, "tools/helm"), "rollback", "berth", revision, "--namespace="+installation, "--kubeconfig="+c.kubeconfig)
		cmd.Env = []string{"HOME=" + t.TempDir()}
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("helm rollback: %v\n%s", err, out)
		}
	}
	wantPool := func(size string) {
		t.Helper()
		pool, err := api.Pools.Get(t.Context(), "fast")
		if check(t, err); pool.Spec.File.Size.String() != size {
			t.Errorf("the Pool has the size %s, want %s", pool.Spec.File.Size, size)
		}
		_, err = c.StorageV1().StorageClasses().Get(t.Context(), "fast", metav1.GetOptions{})
		check(t, err)
	}
	c.install(t, poolValues("1Gi"))
	c.install(t, poolValues("2Gi"))
	wantPool("2Gi")
	rollBack("1")
	wantPool("1Gi")
	c.install(t, poolValues("3Gi"))
	wantPool("3Gi")
	rollBack("2")
	wantPool("2Gi")

	check(t, lacking(c.install(t, "storageClasses: [{name: fast, pool: fast}]"), "kubectl delete pools.berth.io fast"))
	wantPool("2Gi")
}

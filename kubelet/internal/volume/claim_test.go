//go:build root

package volume_test

import (
	"os"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	filesystem = corev1.PersistentVolumeFilesystem
	once       = corev1.ReadWriteOnce
)

func claiming(pod, claim string) *corev1.Pod {
	return podWith(pod, corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}})
}

// withClaim returns a node with a staging driver, and a claim named data.
func withClaim(t *testing.T) (*node, *driver) {
	n := newNode(t)
	n.bind("data", filesystem, once)
	return n, n.serve(stages)
}

func TestSharedClaimStaysStagedUntilItsLastPodGoes(t *testing.T) {
	n, d := withClaim(t)
	write(t, n.start(claiming("a", "data")).HostPath+"/rows", "kept")
	b := n.start(claiming("b", "data")).HostPath
	equal(t, d.history(), "stage publish stage publish")
	n.start(claiming("b", "data"))
	must(t, n.TearDown(t.Context(), "a"))
	equal(t, d.history(), "unpublish")
	equal(t, read(t, b+"/rows"), "kept")
	must(t, n.TearDown(t.Context(), "b"))
	equal(t, d.history(), "unpublish unstage")
	equal(t, read(t, n.start(claiming("c", "data")).HostPath+"/rows"), "kept")
	n.finish()
}

func TestReadOnlyClaimIsNeitherWritableNorRegrouped(t *testing.T) {
	n, _ := withClaim(t)
	pod := claiming("a", "data")
	pod.Spec.Volumes[0].PersistentVolumeClaim.ReadOnly, pod.Spec.SecurityContext.FSGroup = true, new(int64(7))
	mount := n.start(pod)
	equal(t, mount.Readonly, true)
	equal(t, access(t, mount.HostPath), "755:0")
	refused(t, os.Mkdir(mount.HostPath+"/x", 0o700), "read-only")
	n.finish()
}

func TestReadWriteOncePodWaitsForItsHolder(t *testing.T) {
	n := newNode(t)
	n.bind("data", filesystem, corev1.ReadWriteOncePod)
	d := n.serve(stages, csi.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER)
	n.start(claiming("a", "data"))
	equal(t, d.published.VolumeCapability.AccessMode.Mode, csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER)
	n.restart()
	n.register(d)
	refused(t, n.setUp(claiming("b", "data")), "UID a to release claim data")
	must(t, n.Unmount(t.Context(), "a"))
	n.start(claiming("b", "data"))
	n.finish()
}

func TestBlockClaimIsADevice(t *testing.T) {
	n := newNode(t)
	disk := n.bind("raw", corev1.PersistentVolumeBlock, once).Spec.CSI.VolumeHandle
	d := n.serve(stages)
	for name, permissions := range map[string]string{"writer": "mrw", "reader": "r"} {
		pod := claiming(name, "raw")
		pod.Spec.Volumes[0].PersistentVolumeClaim.ReadOnly = name == "reader"
		must(t, n.setUp(pod))
		refused(t, n.mountsError(pod), "belongs in volumeDevices")
		_, devices, err := n.Mounts(pod, &corev1.Container{VolumeDevices: []corev1.VolumeDevice{{Name: "v", DevicePath: "/dev/raw"}}}, nil)
		must(t, err)
		equal(t, devices[0].ContainerPath+" "+devices[0].Permissions, "/dev/raw "+permissions)
		if name == "writer" {
			must(t, os.WriteFile(devices[0].HostPath, []byte("rows"), 0))
		}
	}
	n.finish()
	equal(t, d.history(), "stage publish stage publish unpublish unpublish unstage")
	equal(t, read(t, disk)[:4], "rows")
}

func TestFSGroupFollowsItsChangePolicyAndNoLink(t *testing.T) {
	n, _ := withClaim(t)
	outside := t.TempDir() + "/file"
	write(t, outside, "")
	root := n.start(claiming("seed", "data")).HostPath
	write(t, root+"/dir/file", "")
	must(t, os.Symlink(outside, root+"/link"))
	start := func(name string, policy corev1.PodFSGroupChangePolicy) string {
		pod := claiming(name, "data")
		pod.Spec.SecurityContext = &corev1.PodSecurityContext{FSGroup: new(int64(7)), FSGroupChangePolicy: &policy}
		return access(t, n.start(pod).HostPath+"/dir/file")
	}
	equal(t, start("first", corev1.FSGroupChangeOnRootMismatch), "660:7")
	equal(t, access(t, root)+" "+access(t, root+"/dir")+" "+access(t, outside), "2775:7 2770:7 600:0")
	equal(t, start("second", corev1.FSGroupChangeAlways), "660:7")

	// PostgreSQL, for one, narrows its files' modes and needs them to stay so.
	must(t, os.Chmod(root+"/dir/file", 0o600))
	equal(t, start("second", corev1.FSGroupChangeAlways), "600:7")
	equal(t, start("third", corev1.FSGroupChangeOnRootMismatch), "600:7")
	equal(t, start("fourth", corev1.FSGroupChangeAlways), "660:7")
	n.finish()
}

func TestDriverDecidesWhoAppliesFSGroup(t *testing.T) {
	for name, c := range map[string]struct {
		policy     storagev1.FSGroupPolicy
		access     corev1.PersistentVolumeAccessMode
		capability csi.NodeServiceCapability_RPC_Type
		want, told string
	}{
		"nobody":          {policy: storagev1.NoneFSGroupPolicy, access: once, want: "755:0"},
		"not when shared": {access: corev1.ReadWriteMany, want: "755:0"},
		"the kubelet":     {policy: storagev1.FileFSGroupPolicy, access: corev1.ReadWriteMany, want: "2775:7"},
		"the driver":      {access: once, capability: csi.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP, want: "755:0", told: "7"},
	} {
		t.Run(name, func(t *testing.T) {
			n, pod := newNode(t), claiming("a", "data")
			n.bind("data", filesystem, c.access)
			n.csiDrivers[driverName] = &storagev1.CSIDriver{Spec: storagev1.CSIDriverSpec{FSGroupPolicy: &c.policy}}
			d := n.serve(c.capability)
			pod.Spec.SecurityContext.FSGroup = new(int64(7))
			equal(t, access(t, n.start(pod).HostPath), c.want)
			equal(t, d.published.VolumeCapability.GetMount().VolumeMountGroup, c.told)
			n.finish()
			equal(t, d.history(), "publish unpublish")
		})
	}
}

func TestDriverIsGivenSecretsAndPodInfo(t *testing.T) {
	n, d := withClaim(t)
	n.csiDrivers[driverName] = &storagev1.CSIDriver{Spec: storagev1.CSIDriverSpec{PodInfoOnMount: new(true)}}
	n.volumes["pv-data"].Spec.CSI.NodePublishSecretRef = &corev1.SecretReference{Namespace: "default", Name: "key"}
	refused(t, n.setUp(claiming("a", "data")), "Secret default/key")
	n.secrets["key"] = &corev1.Secret{Data: map[string][]byte{"word": []byte("open")}}
	n.start(claiming("a", "data"))
	equal(t, d.published.Secrets["word"]+" "+d.published.VolumeContext["csi.storage.k8s.io/pod.name"], "open a")
	n.finish()
}

func TestVolumeOfAnotherClaimOrPodIsNotMounted(t *testing.T) {
	n, d := withClaim(t)
	refused(t, n.setUp(claiming("a", "other")), "waiting for claim default/other")
	n.claims["data"].UID = "made-anew"
	refused(t, n.setUp(claiming("a", "data")), "to be bound to claim default/data")

	n.bind("b-v", filesystem, once)
	pod := podWith("b", corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}})
	refused(t, n.setUp(pod), "was not made for this pod")
	equal(t, d.history(), "")
	n.claims["b-v"].OwnerReferences = []metav1.OwnerReference{{UID: pod.UID, Controller: new(true)}}
	equal(t, missing(n.start(pod).HostPath+"/lost+found"), false)
	n.finish()
}

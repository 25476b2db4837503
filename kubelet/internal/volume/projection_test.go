//go:build root

package volume_test

import (
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

var settings = corev1.LocalObjectReference{Name: "settings"}

func configured(items ...corev1.KeyToPath) *corev1.Pod {
	return podWith("a", corev1.VolumeSource{ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: settings, Items: items}})
}

func TestConfigMapFilesFollowTheirObjectAndOutliveIt(t *testing.T) {
	n, pod := newNode(t), configured()
	refused(t, n.setUp(pod), "ConfigMap default/settings")
	refused(t, n.mountsError(pod), "not set up")
	n.configMaps["settings"] = &corev1.ConfigMap{Data: map[string]string{"a": "1"}, BinaryData: map[string][]byte{"b": {0}}}
	mount := n.start(pod)
	equal(t, mount.Readonly, true)
	equal(t, read(t, mount.HostPath+"/a")+read(t, mount.HostPath+"/b")+access(t, mount.HostPath+"/a"), "1\x00644:0")

	n.configMaps["settings"] = &corev1.ConfigMap{Data: map[string]string{"a": "2"}}
	must(t, n.setUp(pod))
	equal(t, missing(mount.HostPath+"/b"), true)
	clear(n.configMaps)
	equal(t, read(t, n.start(pod).HostPath+"/a"), "2")
	n.finish()
}

func TestStaleFilesAreLoggedOnceEachTime(t *testing.T) {
	n, pod := newNode(t), configured()
	for range 2 {
		n.configMaps["settings"] = &corev1.ConfigMap{}
		must(t, n.setUp(pod))
		clear(n.configMaps)
		for range 3 {
			must(t, n.setUp(pod))
		}
	}
	equal(t, strings.Count(n.log.String(), "keeps its last files"), 2)
	n.finish()
}

func TestSubPathSeesAnUpdateOnlyAtTheNextStart(t *testing.T) {
	n, pod := newNode(t), configured()
	pod.Spec.Containers[0].VolumeMounts[0].SubPath = "a"
	n.configMaps["settings"] = &corev1.ConfigMap{Data: map[string]string{"a": "1"}}
	path := n.start(pod).HostPath
	for _, next := range []string{"2", "3"} {
		before := n.configMaps["settings"].Data["a"]
		n.configMaps["settings"].Data["a"] = next
		must(t, n.setUp(pod))
		equal(t, read(t, path), before)
		equal(t, read(t, n.start(pod).HostPath), next)
	}
	n.configMaps["settings"].Data["a"] = "4"
	must(t, n.setUp(pod))
	n.finish()
}

func TestMissingKeyIsAnErrorUnlessOptional(t *testing.T) {
	n, pod := newNode(t), configured(corev1.KeyToPath{Key: "b", Path: "b"})
	n.configMaps["settings"] = &corev1.ConfigMap{Data: map[string]string{"a": "1"}}
	refused(t, n.setUp(pod), `no key "b"`)
	pod.Spec.Volumes[0].ConfigMap.Optional = new(true)
	equal(t, missing(n.start(pod).HostPath+"/a"), true)
	n.finish()
	clear(n.configMaps)
	equal(t, missing(n.start(pod).HostPath+"/..data"), false)
	n.finish()
}

func TestKeyOrItemOutsideItsVolumeIsRefused(t *testing.T) {
	n, outside := newNode(t), t.TempDir()+"/file"
	for _, path := range []string{"../file", outside, "a/../../file", "..data", ".", ""} {
		n.configMaps["settings"] = &corev1.ConfigMap{Data: map[string]string{path: "1"}}
		refused(t, n.setUp(configured()), "must be relative")
		refused(t, n.setUp(configured(corev1.KeyToPath{Key: path, Path: path})), "must be relative")
	}
	equal(t, missing(outside), true)
	n.finish()
}

func TestSecretStaysInMemoryWithItsModes(t *testing.T) {
	n := newNode(t)
	n.secrets["key"] = &corev1.Secret{Data: map[string][]byte{"a": []byte("word")}}
	source := corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: "key", DefaultMode: new(int32(0o400)), Items: []corev1.KeyToPath{
		{Key: "a", Path: "deep/er"}, {Key: "a", Path: "run", Mode: new(int32(0o500))},
	}}}
	dir := n.start(podWith("a", source)).HostPath
	equal(t, read(t, dir+"/deep/er")+" "+access(t, dir+"/deep/er")+" "+access(t, dir+"/run"), "word 400:0 500:0")
	var stat unix.Statfs_t
	must(t, unix.Statfs(dir, &stat))
	equal(t, stat.Type, unix.TMPFS_MAGIC)

	grouped := podWith("b", source)
	grouped.Spec.SecurityContext.FSGroup = new(int64(7))
	equal(t, access(t, n.start(grouped).HostPath+"/deep/er"), "440:7")
	n.finish()
}

func TestDownwardAndProjectedFilesFollowThePod(t *testing.T) {
	fields := []corev1.DownwardAPIVolumeFile{
		{Path: "labels", FieldRef: &corev1.ObjectFieldSelector{FieldPath: "metadata.labels"}},
		{Path: "cpu", ResourceFieldRef: &corev1.ResourceFieldSelector{ContainerName: "c", Resource: "limits.cpu"}},
	}
	n := newNode(t)
	n.configMaps["settings"] = &corev1.ConfigMap{Data: map[string]string{"a": "first", "b": "1"}}
	n.secrets["settings"] = &corev1.Secret{Data: map[string][]byte{"a": []byte("later")}}
	projected := podWith("b", corev1.VolumeSource{Projected: &corev1.ProjectedVolumeSource{Sources: []corev1.VolumeProjection{
		{ConfigMap: &corev1.ConfigMapProjection{LocalObjectReference: settings}},
		{Secret: &corev1.SecretProjection{LocalObjectReference: settings}},
		{DownwardAPI: &corev1.DownwardAPIProjection{Items: fields}},
	}}})
	for _, pod := range []*corev1.Pod{podWith("a", corev1.VolumeSource{DownwardAPI: &corev1.DownwardAPIVolumeSource{Items: fields}}), projected} {
		pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{"cpu": resource.MustParse("1500m")}
		dir := n.start(pod).HostPath
		equal(t, read(t, dir+"/labels")+read(t, dir+"/cpu"), "2")
		pod.Labels = map[string]string{"tier": "db"}
		must(t, n.setUp(pod))
		equal(t, read(t, dir+"/labels"), `tier="db"`)
	}
	dir := n.start(projected).HostPath
	equal(t, read(t, dir+"/a")+read(t, dir+"/b"), "later1")
	n.finish()
}

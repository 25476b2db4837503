package standalone

import (
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestAClaimGetsItsOwnClassOrTheDefault(t *testing.T) {
	class := func(name, metadata string) string {
		return document("storage.k8s.io/v1", "StorageClass", name+metadata, "provisioner: csi.berth.io, parameters: {pool: default}")
	}
	marked := class("marked", `, annotations: {`+defaultClassAnnotation+`: "true"}`)
	for _, c := range []struct{ text, want string }{
		{claimText("c") + class("fast", ""), "default"},
		{claimText("c") + class("fast", "") + marked, "marked"},
		{claimText("c", "storageClassName: fast") + class("fast", "") + marked, "fast"},
		{claimText("c", "storageClassName: absent"), ""},
	} {
		items := parse(t, c.text)
		got, err := Machine{}.classOf(items[0].(*corev1.PersistentVolumeClaim), items.Objects())
		if (err != nil) != (c.want == "") || err == nil && got.Name != c.want {
			t.Errorf("%sgives %v (%v), want %q", c.text, got, err, c.want)
		}
	}
}

func TestTheDefaultPoolGivesWayToOneWithItsDirectory(t *testing.T) {
	for _, c := range []struct{ name, spec, want string }{
		{"own", "file: {directory: /other}", "default:/state/pool own:/other"},
		{"own", "file: {directory: /state/pool}", "own:/state/pool"},
		{"default", "file: {directory: /other}", "default:/other"},
		{"own", "nodeSelector: {matchLabels: {a: b}}, file: {directory: /state/pool}", "default:/state/pool"},
	} {
		var got []string
		for _, p := range (Machine{Root: "/state"}).pools(parse(t, document("berth.io/v1alpha1", "Pool", c.name, "spec: {"+c.spec+"}")).Objects()) {
			got = append(got, p.Name+":"+p.Spec.File.Directory)
		}
		if slices.Sort(got); strings.Join(got, " ") != c.want {
			t.Errorf("%+v gives %v", c, got)
		}
	}
}

package manual_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	schedulerconfig "k8s.io/kube-scheduler/config/v1"
	"sigs.k8s.io/yaml"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/driver/device/generic"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/testbed"
)

func TestEveryYAMLBlockOfTheManualIsAccepted(t *testing.T) {
	for _, page := range pages() {
		for _, match := range fenced.FindAllStringSubmatch(read(page), -1) {
			if match[1] != "yaml" {
				continue
			}
			if err := accept(t, match[2]); err != nil {
				t.Errorf("%s: %v\n%s", page, err, match[2])
			}
		}
	}
}

func TestEveryManifestThatTheManualAppliesFromAShellIsAccepted(t *testing.T) {
	hereDocument := regexp.MustCompile(`(?ms) -f - <<EOF\n(.*?)^EOF$`)
	for _, page := range pages() {
		for _, match := range hereDocument.FindAllStringSubmatch(read(page), -1) {
			if err := accept(t, match[1]); err != nil {
				t.Errorf("%s: %v\n%s", page, err, match[1])
			}
		}
	}
}

func TestEveryExampleIsAcceptedAndHasATest(t *testing.T) {
	var tests strings.Builder
	for _, file := range glob("test/*/*_test.go", "test/upstream/*/*_test.go") {
		tests.WriteString(read(file))
	}
	for _, path := range glob("examples/*.yaml", "examples/*/*.yaml") {
		if path == "examples/kind/cluster.yaml" {
			continue // Only kind reads it.
		}
		if err := accept(t, read(path)); err != nil {
			t.Errorf("%s: %v", path, err)
		}
		if !strings.Contains(tests.String(), `"`+strings.TrimPrefix(path, "examples/")+`"`) {
			t.Errorf("no test runs %s", path)
		}
	}
}

func TestAFaultyExampleOfEachSortIsRefused(t *testing.T) {
	for _, text := range []string{
		"apiVersion: berth.io/v1alpha1\nkind: Pool\nmetadata: {name: a}\nspec: {file: {folder: /a}}",
		"kind: KubeSchedulerConfiguration\nprofile: []",
		"devices: [{name: a, group: []}]",
		"containers:\n  - {name: a, resource: {}}",
		"spec:\n  lvm: {group: vg0}",
		"config: [{opaque: {driver: dra.berth.io, parameters: {fsType: vfat}}}]",
		"monitoring: {alert: true}",
	} {
		if accept(t, text) == nil {
			t.Errorf("accepted %s", text)
		}
	}
}

// accept gives YAML to what would read it. A part of an object is completed first, by its first key.
func accept(t *testing.T, text string) error {
	has := func(pattern string) bool { return regexp.MustCompile(`(?m)^` + pattern).MatchString(text) }
	nested := func(depth int) string {
		return strings.ReplaceAll("\n"+text, "\n", "\n"+strings.Repeat(" ", depth))
	}
	file := filepath.Join(t.TempDir(), "example.yaml")
	if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
		return err
	}
	const named = "\nmetadata: {name: a}\n"
	switch {
	case has("kind: KubeSchedulerConfiguration"):
		return yaml.UnmarshalStrict([]byte(text), new(schedulerconfig.KubeSchedulerConfiguration))
	case has("kind: VolumeMove"):
		return yaml.UnmarshalStrict([]byte(text), new(v1alpha1.VolumeMove))
	case has(`(\{.*)?kind: `):
	case has("devices:"):
		return generic.Source{File: file}.Check()
	case has("containers:"):
		if !strings.Contains(text, "image:") {
			text = regexp.MustCompile(`(?m)^  - name: .*$`).ReplaceAllString(text, "$0\n    image: a")
		}
		text = "apiVersion: v1\nkind: Pod" + named + "spec:" + nested(2)
	case has("spec:"):
		text = "apiVersion: berth.io/v1alpha1\nkind: Pool" + named + text
	case has("config:"):
		text = "apiVersion: resource.k8s.io/v1\nkind: ResourceClaim" + named +
			"spec:\n  devices:\n    requests: [{name: data, exactly: {deviceClassName: disk.berth.io}}]" + nested(4)
	default:
		return acceptValues(t, file)
	}
	set, err := manifest.Parse("example.yaml", []byte(text))
	if err == nil && len(set.Documents) == 0 {
		return errors.New("berth reads none of its objects")
	}
	return err
}

// acceptValues renders the chart, and reads the Pools and classes that the values make.
func acceptValues(t *testing.T, file string) error {
	rendered, err := command.Run(t.Context(), testbed.Built(t, "tools/helm"), "template", "berth", filepath.Join(testbed.Checkout(), "charts", "berth"),
		"--kube-version", "1.37.0", "--values", file, "--set", "image=localhost/berth:dev")
	if err != nil {
		return fmt.Errorf("as the chart's values: %w", err)
	}
	documents := slices.DeleteFunc(strings.Split(string(rendered), "\n---"), func(document string) bool {
		return !regexp.MustCompile(`(?m)^kind: (Pool|StorageClass)$`).MatchString(document)
	})
	_, err = manifest.Parse("the chart", []byte(strings.Join(documents, "\n---")))
	return err
}

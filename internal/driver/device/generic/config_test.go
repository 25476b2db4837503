package generic

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"unicode/utf16"

	"berth.io/berth/internal/model/podspec"
)

const example = `domain: example.com
devices:
  - name: serial
    groups:
      - &tty
        count: 2
        paths:
          - {path: " /dev/ttyUSB* ", mountpath: /dev/serial/, limit: 3, optional: true}
      - <<: *tty
        count: 0
      - usb: [{vendor: "0403", product: 0x6001, serial: 0001}]
  - name: firmware
    groups: [{paths: [{path: /lib/firmware, type: Mount, readOnly: true}]}]
`

func TestAFileReadsTheSameInEveryEncoding(t *testing.T) {
	tty := []pathSpec{{glob: "/dev/ttyUSB*", mountPath: "/dev/serial/", permissions: "mrw", optional: true, limit: 3}}
	want := config{domain: "example.com", devices: []spec{
		{"serial", []group{{count: 2, paths: tty}, {count: 1, paths: tty}, {count: 1, usb: []usbSpec{{0x403, 0x6001, "0001"}}}}, false},
		{"firmware", []group{{count: 1, paths: []pathSpec{{glob: "/lib/firmware", permissions: "mrw", mount: true, readOnly: true, limit: 1}}}}, false},
	}}
	var wide []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + example)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	for _, text := range []string{example, "\ufeff" + example, strings.ReplaceAll(example, "\n", "\r\n"), "# note\n---\n" + example + "---\n", string(wide)} {
		if got, err := parseFile("c.yaml", []byte(text)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%q: got %+v, %v", text, got, err)
		}
	}
}

func TestAFaultNamesItsFileLineFieldAndCause(t *testing.T) {
	for _, c := range []struct{ old, replacement, want string }{
		{example, "", "c.yaml: is empty"},
		{example, "devices:", "c.yaml:1: devices: is required"},
		{example, "[]", "c.yaml:1: expected a mapping"},
		{example, example + "---\n" + example, "c.yaml:15: a second document"},
		{example, strings.Repeat("#", maxConfigSize+1), "c.yaml: is larger than 1 MiB"},
		{example, strings.Repeat("[", 100_000), "c.yaml:1: nested"},
		{example, "devices: [&a {<<: *a}]", "nested more than 100 levels"},
		{example, "devices: [{name: a, groups: [&g {paths: [&p {path: /a}" + strings.Repeat(", *p", 999) + "]}" + strings.Repeat(", *g", 999) + "]}]", "counting those behind aliases"},
		{"example.com", "Example", `c.yaml:1: domain: "Example" is not a lower-case DNS name`},
		{"example.com", "disk.berth.io", "c.yaml:1: domain: disk.berth.io is reserved"},
		{"example.com", "kubernetes.io", "reserved for Kubernetes"},
		{"name: serial", "name: ../x", `c.yaml:3: devices[0].name: "../x" must be`},
		{"name: firmware", "name: serial", `c.yaml:12: devices[1]: the name "serial" is used twice`},
		{"count: 2", "cuont: 2", "c.yaml:6: devices[0].groups[0].cuont: unknown field; did you mean \"count\"?"},
		{"count: 2", "count: -1", "c.yaml:6: devices[0].groups[0].count: must be a whole number from 1 to 75000"},
		{"count: 2", "count: 75001", "count: must be a whole number"},
		{"count: 2", "count: 1.5", "count: expected a whole number"},
		{"count: 2", "count: 2\n        Count: 3", "c.yaml:7: devices[0].groups[0].Count: duplicate key"},
		{"- usb:", "- paths: [{path: /a}]\n        usb:", "devices[0].groups[2]: needs exactly one of paths and usb"},
		{"/dev/ttyUSB*", "dev/tty", "c.yaml:8: devices[0].groups[0].paths[0].path: \"dev/tty\" must be an absolute path"},
		{"/dev/ttyUSB*", "/dev/*/[", "is not a valid glob"},
		{"/dev/serial/", "/dev/../etc", "paths[0].mountPath: "},
		{"limit: 3", "permissions: rx", `permissions: "rx" must be made of r, w and m`},
		{"optional: true", "optional: maybe", "optional: expected a boolean"},
		{"type: Mount", "type: mount", `type: "mount" must be Device or Mount`},
		{"type: Mount, ", "", "readOnly applies only to type Mount"},
		{"path: /lib/firmware, ", "", "c.yaml:13: devices[1].groups[0].paths[0]: path is required"},
		{`"0403"`, "1209", "c.yaml:11: devices[0].groups[2].usb[0].vendor: 1209 could be decimal or hexadecimal"},
		{`"0403"`, "1a86f", "must be up to four hexadecimal digits"},
		{`vendor: "0403", `, "", "vendor and product are required"},
	} {
		_, err := parseFile("c.yaml", []byte(strings.Replace(example, c.old, c.replacement, 1)))
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%.60q: got %v, want %s", c.replacement, err, c.want)
		}
	}
}

func TestFlagsOutrankTheFile(t *testing.T) {
	file := filepath.Join(t.TempDir(), "c.yaml")
	if err := os.WriteFile(file, []byte(example), 0o600); err != nil {
		t.Fatal(err)
	}
	const flag = `{"name": "serial", "groups": [{"usb": [{"vendor": 1209, "product": "000F"}]}]}`
	got, err := Source{File: file, Domain: "other.org", Devices: []string{flag}}.load()
	if err != nil || len(got.devices) != 2 || got.resource(got.devices[1]) != "other.org/serial" || got.devices[1].groups[0].usb[0] != (usbSpec{0x1209, 0xf, ""}) {
		t.Errorf("got %+v, %v", got, err)
	}
	for want, source := range map[string]Source{
		`--device #2: name: "serial" is used twice`:  {Devices: []string{flag, flag}},
		"--device #1: groups[0]: expected a mapping": {Devices: []string{"{name: a, groups: [1]}"}},
		"--device #1: expected a mapping":            {Devices: []string{"/dev/kvm"}},
		"--domain: ":                                 {Domain: "a b"},
		"berth.io/fuse is berth's own":               {Domain: "berth.io", Devices: []string{strings.Replace(flag, "serial", "fuse", 1)}},
		file + "x: no such file":                     {File: file + "x"},
		"is not a regular file":                      {File: t.TempDir()},
	} {
		if err := source.Check(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

// resources returns a file of that many resources, each with five groups.
func resources(count int) []byte {
	text := []byte("devices:\n")
	for i := range count {
		text = fmt.Appendf(text, "  - name: r%d\n    groups:\n%s", i, strings.Repeat("      - {count: 10, paths: [{path: /dev/ttyUSB*, mountPath: /dev/serial/}]}\n", 5))
	}
	return text
}

func TestTooManyResourcesAreRefused(t *testing.T) {
	if _, err := parseFile("c.yaml", resources(maxResources+1)); err == nil || !strings.Contains(err.Error(), "more than 64 devices") {
		t.Errorf("in a file: %v", err)
	}
	source := Source{File: filepath.Join(t.TempDir(), "c.yaml")}
	if err := os.WriteFile(source.File, resources(maxResources), 0o600); err != nil {
		t.Fatal(err)
	}
	if err := source.Check(); err != nil {
		t.Errorf("at the limit: %v", err)
	}
	source.Devices = []string{"{name: more, groups: [{paths: [{path: /dev/null}]}]}"}
	if err := source.Check(); err == nil || !strings.Contains(err.Error(), "there are 65, and the limit is 64") {
		t.Errorf("with a flag: %v", err)
	}
}

func BenchmarkInput(b *testing.B) {
	for _, count := range []int{6, 60} {
		b.Run(fmt.Sprint(count, " resources"), func(b *testing.B) {
			text := resources(count)
			for b.Loop() {
				if c, err := parseFile("c.yaml", text); err != nil || len(c.devices) != count {
					b.Fatal(err)
				}
			}
		})
	}
}

func FuzzAFileIsUsableOrItsFaultIsPlaced(f *testing.F) {
	f.Add([]byte(example))
	f.Add([]byte(`{"devices": [{"name": "kvm", "groups": [{"count": 3, "paths": [{"path": "/dev/kvm"}]}]}]}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		if _, err := parseFlag("--device", string(text)); err != nil && !strings.HasPrefix(err.Error(), "--device:") {
			t.Fatal(err)
		}
		c, err := parseFile("c.yaml", text)
		if err != nil {
			if !strings.HasPrefix(err.Error(), "c.yaml:") {
				t.Fatal(err)
			}
			return
		}
		for _, d := range c.devices {
			if err := podspec.CheckResourceName(DefaultDomain + "/" + d.name); err != nil {
				t.Fatal(err)
			}
			for _, g := range d.groups {
				for _, p := range g.paths {
					if !filepath.IsAbs(p.glob) || p.limit < 1 || g.count < 1 || g.count > maxDevices {
						t.Fatalf("accepted %+v", g)
					}
				}
			}
		}
	})
}

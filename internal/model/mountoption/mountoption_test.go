package mountoption

import (
	"strings"
	"testing"
)

func TestMountOptionsPastTheLimitAreRefused(t *testing.T) {
	most := strings.Repeat("a", maxBytes)
	if at, past := Check([]string{most}), Check([]string{most, ""}); at != nil || past == nil {
		t.Errorf("at the limit: %v; past it: %v", at, past)
	}
}

func TestOptionsThatWouldMountSomethingElseAreRefused(t *testing.T) {
	for options, want := range map[string]string{
		"noatime,logdev=/dev/sda": "another device", `a="b,device=/dev/sda,c"`: "another device", `context="a,b`: "never closed",
		"bind": `"bind" is not supported`, "X-mount.subdir=a": "not supported", "verity.roothash=0": "not supported",
	} {
		if err := Check([]string{options}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", options, err, want)
		}
	}
}

func TestReplacedOptionsKeepTheirRestrictions(t *testing.T) {
	got := Replace([]string{"noatme,noexec", "ro=recursive", "ro=1", "bind", `x-a="b,nodev"`}, []string{"noatime", "rw"})
	if want := "noexec ro=recursive noatime rw"; strings.Join(got, " ") != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

package podspec

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestAnNFSServerIsOneHost(t *testing.T) {
	for server, want := range map[string]string{
		"NAS_1.example.": "NAS_1.example.:/a b", "10.0.0.1": "10.0.0.1:/a b", "fd00::1": "[fd00::1]:/a b", "[fe80::1%eth0]": "[fe80::1%eth0]:/a b",
		"": "", "-o": "", "a,b": "", "a:2049": "", "a b": "", "nfs://a": "", "fe80::1%a,b": "",
	} {
		if got, err := NFSSource(&corev1.NFSVolumeSource{Server: server, Path: "/a b"}); got != want || (err == nil) != (want != "") {
			t.Errorf("%q: got %q and %v, want %q", server, got, err, want)
		}
	}
}

func FuzzNFSSource(f *testing.F) {
	f.Add("[fe80::1%eth0]")
	f.Add("nas")
	f.Fuzz(func(t *testing.T, server string) {
		source, err := NFSSource(&corev1.NFSVolumeSource{Server: server, Path: "/"})
		if host := strings.TrimSuffix(source, ":/"); err == nil && (host == "" || host[0] == '-' || strings.ContainsAny(host, ",/ \n\x00")) {
			t.Errorf("%q becomes %q", server, source)
		}
	})
}

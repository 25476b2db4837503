package keyring_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet/internal/keyring"
)

func secret(config string) []*corev1.Secret {
	return []*corev1.Secret{{Type: corev1.SecretTypeDockerConfigJson, Data: map[string][]byte{corev1.DockerConfigJsonKey: []byte(config)}}}
}

func TestCredentialsGoOnlyWhereTheyWereWrittenFor(t *testing.T) {
	for _, c := range []struct {
		key, image string
		want       bool
	}{
		{"r.example", "r.example/app", true},
		{"https://r.example/v2/", "r.example/team/app:1", true},
		{"https://" + name.DefaultRegistry + "/v1/", "busybox", true},
		{"*.example", "r.example/app", true},
		{"r.example/team", "r.example/team/app", true},
		{"[::1]:5000", "[::1]:5000/app", true},
		{"r.example/team", "r.example/teammate/app", false},
		{"*.example", "a.r.example/app", false},
		{"*.example", "r.example:5000/app", false},
		{"r.example", "r.example.test/app", false},
		{"r.example:5000", "r.example/app", false},
		{"", "busybox", false},
	} {
		found, err := keyring.Lookup(c.image, secret(fmt.Sprintf(`{"auths": {%q: {"auth": "dTpwOnE="}}}`, c.key)))
		if err != nil || (len(found) == 1) != c.want || c.want && (found[0].Username != "u" || found[0].Password != "p:q") {
			t.Errorf("%q for %s: got %v, %v", c.key, c.image, found, err)
		}
	}
}

func TestTheMostSpecificCredentialsComeFirst(t *testing.T) {
	found, err := keyring.Lookup("r.example/team/app", secret(`{"auths": {"r.example": {"username": "any"}, "r.example/team": {"username": "team"}}}`))
	if err != nil || len(found) != 2 || found[0].Username != "team" {
		t.Errorf("got %v, %v", found, err)
	}
}

func TestABrokenSecretIsNeverQuoted(t *testing.T) {
	for _, config := range []string{`hunter2`, `{"auths": {"r.example": {"auth": "hunter2"}}}`} {
		if _, err := keyring.Lookup("r.example/app", secret(config)); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v", config, err)
		}
	}
}

func TestASecretOfAnotherTypeIsPassedOver(t *testing.T) {
	other := &corev1.Secret{Type: corev1.SecretTypeOpaque, Data: secret(`{"auths": {"r.example": {"username": "other"}}}`)[0].Data}
	found, err := keyring.Lookup("r.example/app", append([]*corev1.Secret{other}, secret(`{"auths": {"r.example": {"username": "u"}}}`)...))
	if err != nil || len(found) != 1 || found[0].Username != "u" {
		t.Errorf("got %v, %v", found, err)
	}
}

func TestTheNodesCredentialsAreInTheFirstSoundFile(t *testing.T) {
	dir, home := t.TempDir(), t.TempDir()
	t.Setenv("HOME", home)
	testbed.Check(t, os.Mkdir(filepath.Join(home, ".docker"), 0o700))
	var own []string // The machine's files are not the test's.
	for _, path := range keyring.NodeFiles(dir) {
		if strings.HasPrefix(path, filepath.Dir(dir)) {
			own = append(own, path)
		}
	}
	for _, c := range []struct{ file, text, user, fault string }{
		{home + "/.dockercfg", `{"r.example": {"username": "legacy"}}`, "legacy", ""},
		{home + "/.docker/config.json", `{"auths": {"r.example": {"username": "home"}}}`, "home", ""},
		{dir + "/config.json", `hunter2`, "home", dir + "/config.json: it does not hold a Docker configuration"},
		{dir + "/config.json", `{"auths": {"r.example": {"username": "kubelet"}}}`, "kubelet", ""},
		{dir + "/config.json", `{"auths": {"r.example": {}}, "credsStore": "pass"}`, "", ""},
	} {
		testbed.Check(t, os.WriteFile(c.file, []byte(c.text), 0o600))
		found, err := keyring.OfNode("r.example/app", own)
		testbed.WantError(t, err, c.fault)
		if (len(found) == 0) != (c.user == "") || len(found) > 0 && found[0].Username != c.user {
			t.Errorf("after %s: got %v", c.text, found)
		}
	}
}

package server

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/stubkubelet"
)

func TestAKubeletThatReplacesTheOneJustSeenGetsNoRegistrationMeantForThat(t *testing.T) {
	dir := t.TempDir()
	first := stubkubelet.Start(t, dir)
	seen, err := os.OpenFile(filepath.Join(dir, kubeletSocket), unix.O_PATH, 0)
	testbed.Check(t, err)
	first.Stop()
	second := stubkubelet.Start(t, dir)

	s := New(Config{Resource: "example.com/disk", Dir: dir})
	testbed.Check(t, s.Start())
	defer func() { testbed.Check(t, s.Stop()) }()
	k := &keeper{server: s}
	defer k.forgetKubelet()
	if err := k.register(t.Context(), seen); !unanswered(err) {
		t.Errorf("registering with a kubelet that has gone: %v", err)
	}
	testbed.WantEqual(t, "the new kubelet's registrations", second.Registrations(), 0)
}

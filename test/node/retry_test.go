package node_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestAVolumeThatCannotBeMadeIsTriedAfterAPauseAndLoggedOnce(t *testing.T) {
	programs := t.TempDir()
	mkfs, tries := filepath.Join(programs, "mkfs.ext4"), filepath.Join(programs, "tries")
	check(t, os.WriteFile(mkfs, []byte("#!/bin/sh\necho >> "+tries+"\nexit 1\n"), 0o755))
	b := berthnode.New(t)
	b.Env = []string{"PATH=" + programs + ":" + os.Getenv("PATH")}
	b.Start()

	began := time.Now()
	manifests := claim("huge", "500Ti") + usingClaim("greedy", "huge", idle) + claim("data", "16Mi") + usingClaim("unlucky", "data", idle)
	for range 3 {
		b.MustWith(manifests, "apply", "-f", "-")
	}
	contains(t, b.AwaitPod("unlucky", waitingFor(corev1.PodReasonUnschedulable)).Status.Message, "mkfs.ext4")
	lines, err := os.ReadFile(tries)
	check(t, err)
	if most := 1 + int(time.Since(began)/(10*time.Second)); len(lines) > most {
		t.Errorf("mkfs ran %d times, want at most %d", len(lines), most)
	}

	check(t, os.Remove(mkfs))
	b.AwaitPod("unlucky", podspec.Ready)
	equal(t, "the announcements", strings.Count(b.Log(), "preparing "), 1)
}

package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/controlplane"
)

// rsync measures the baseline. Its data is in a plain directory, so it pays for no loop device and no mount.
func (s *stage) rsync(t *testing.T, bytes int64) outcome {
	w := s.newWorkload(t)
	old, fresh := t.TempDir(), t.TempDir()
	w.start(bytes, fmt.Sprintf("hostPath: {path: %q}", old))
	chill(t, filepath.Join(old, "*"))
	patch := func(spec string) {
		_, err := s.Admin.AppsV1().StatefulSets(namespace).Patch(t.Context(), w.name, types.StrategicMergePatchType, []byte(`{"spec": `+spec+`}`), metav1.PatchOptions{})
		must(t, err)
	}

	start := time.Now()
	patch(`{"replicas": 0}`)
	w.awaitGone()
	copying := time.Now()
	if out, err := s.from.Command("rsync", "--archive", "--whole-file", "--fsync", "--rsh="+s.ssh, old+"/", s.to.IP+":"+fresh).CombinedOutput(); err != nil {
		t.Fatalf("rsync: %v\n%s", err, out)
	}
	dir, err := os.Open(fresh)
	must(t, err)
	must(t, errors.Join(dir.Sync(), dir.Close()))
	bulk := time.Since(copying)
	patch(fmt.Sprintf(`{"replicas": 1, "template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": %q}, "volumes": [{"name": "data", "hostPath": {"path": %q}}]}}}`, s.to.Name, fresh))

	o, _ := w.finish(start)
	o.bulk = bulk
	return o
}

// startSSH runs an sshd in the second node's network, with keys of its own, and returns the command that logs in there.
func (s *stage) startSSH(t *testing.T) string {
	dir, tree := t.TempDir(), testbed.Built(t, "tools/openssh")
	in := func(name string) string { return filepath.Join(dir, name) }
	for _, key := range []string{"host", "user"} {
		testbed.Command(t, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", in(key))
	}
	hostKey, err := os.ReadFile(in("host.pub"))
	must(t, err)
	users, err := os.ReadFile("/etc/passwd")
	must(t, err)
	for name, text := range map[string]string{
		"known_hosts": s.to.IP + " " + string(hostKey),
		"passwd":      fmt.Sprintf("%ssshd:*:65534:65534::/run/sshd:/bin/false\nmover:*:0:0::%s:/bin/sh\n", users, dir),
		"sshd_config": fmt.Sprintf("ListenAddress %s\nHostKey %s\nAuthorizedKeysFile %s\nAuthenticationMethods publickey\nAllowUsers mover\nStrictModes no\nPidFile none\n",
			s.to.IP, in("host"), in("user.pub")),
		// This is berth's cipher too. With AES instructions it is faster than ssh's default.
		"ssh_config": fmt.Sprintf("User mover\nIdentityFile %s\nIdentitiesOnly yes\nIdentityAgent none\nUserKnownHostsFile %s\nBatchMode yes\nCiphers aes128-gcm@openssh.com\n",
			in("user"), in("known_hosts")),
	} {
		must(t, os.WriteFile(in(name), []byte(text), 0o644))
	}
	// The two users and the directory exist only in the test bed's mount namespace.
	must(t, errors.Join(os.Mkdir("/run/sshd", 0o755), unix.Mount(in("passwd"), "/etc/passwd", "", unix.MS_BIND, "")))
	t.Cleanup(func() { must(t, unix.Unmount("/etc/passwd", unix.MNT_DETACH)) })

	libraries, _ := filepath.Glob(filepath.Join(tree, "usr/lib/*-linux-*"))
	sshd := s.to.Command(filepath.Join(tree, "usr/sbin/sshd"), "-D", "-e", "-f", in("sshd_config"))
	sshd.Env = append(os.Environ(), "LD_LIBRARY_PATH="+strings.Join(libraries, ":"))
	server := controlplane.Run(t, sshd)
	testbed.Eventually(t, func() error {
		if !server.Running() {
			t.FailNow()
		}
		if out, err := s.from.Command("ssh", "-F", in("ssh_config"), s.to.IP, "true").CombinedOutput(); err != nil {
			return fmt.Errorf("ssh: %w: %s\n%s", err, out, server.Log())
		}
		return nil
	})
	return "ssh -F " + in("ssh_config")
}

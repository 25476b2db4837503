package joined_test

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/imagearchive"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

// loadBerthImage gives node-a the image that the chart names: the real one's files, with the berth under test.
func (s *scene) loadBerthImage() {
	var layer bytes.Buffer
	tree, archive := must(os.Open(testbed.Built(s, "image-tree.tar"))), must(os.Create(filepath.Join(s.root.TempDir(), "berth.tar")))
	in, out := tar.NewReader(tree), tar.NewWriter(&layer)
	for header, err := in.Next(); !errors.Is(err, io.EOF); header, err = in.Next() {
		s.check(err)
		s.check(out.WriteHeader(header))
		must(io.Copy(out, in))
	}
	image := imagearchive.Image{Name: "docker.io/library/berth:latest", Env: []string{"PATH=/usr/bin"}}
	s.check(errors.Join(imagearchive.AddFile(out, "usr/bin/berth", 0o755, must(os.ReadFile(berthnode.Binary(s)))), out.Close()))
	s.check(errors.Join(imagearchive.Write(archive, image, &layer, int64(layer.Len())), archive.Close(), tree.Close()))
	s.a.Kill()
	s.a.Start("--image-archive=" + archive.Name())
}

// adopt runs berth volume adopt, which dies at the failpoint if there is one, and wants that exit status.
func (s *scene) adopt(status int, at failpoint.Point, args string) string {
	s.Helper()
	ctx, cancel := context.WithTimeout(s.Context(), 2*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, berthnode.Binary(s), strings.Fields("volume adopt -n "+s.name+" --kubeconfig "+s.Kubeconfig+" "+strings.ReplaceAll(args, "SCENE", s.name))...)
	cmd.Env = []string{failpoint.Variable + "=" + string(at)}
	out, err := cmd.CombinedOutput()
	if s.Logf("adopt %s:\n%s", args, out); cmd.ProcessState.ExitCode() != status || ctx.Err() != nil {
		s.Fatalf("it ended with %v, want the status %d", err, status)
	}
	return string(out)
}

func anotherDriversClaimIsAdopted(s *scene) {
	const killed = -1
	s.loadBerthImage()
	s.filePool()
	s.awaitOutput([]string{"get", "nodestorage", s.a.Name, "--output=jsonpath={.status.pools[*].name} "}, s.name)
	s.kubectl("label", "namespace", s.name, "pod-security.kubernetes.io/enforce=baseline")
	s.apply(`{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: SCENE-other}, provisioner: example.com/other}`)
	dir, raw, blocks := s.root.TempDir(), testbed.NewDisk(s.root, diskBytes), make([]byte, diskBytes)
	must(rand.Read(blocks))
	s.check(os.WriteFile(raw.Link(), blocks, 0))
	const describe = `stat -c '%n %u:%g %a %h %Y' . base base/table alias pipe; readlink link; cat alias; stat -c %s sparse; tail -c 4 sparse`
	before := testbed.Command(s, "sh", "-ec", `cd "$0"; mkdir -m 700 base; echo rows > base/table; ln base/table alias; ln -s /etc/passwd link; mkfifo pipe
		truncate -s 5G sparse; echo end >> sparse; chown -hR 999:998 .; chmod 2750 .; `+describe, dir)
	// Kubernetes would delete a hostPath volume that it found released with this policy.
	s.volume("data", "Filesystem", `persistentVolumeReclaimPolicy: Delete, hostPath: {path: `+dir+`}`)
	s.volume("raw-db-0", "Block", `local: {path: `+raw.Link()+`},
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [node-a]}]}]}}`)
	s.kubectl("label", "pvc", "data", "app=shop")
	s.kubectl("annotate", "pvc", "data", "example.com/note=kept")
	state := func() string {
		return s.kubectl("get", "pvc/data", "pv/"+s.name+"-data", "--output=jsonpath={range .items[*]}{.metadata.uid} {.metadata.labels} {.metadata.annotations} {.spec.persistentVolumeReclaimPolicy} {.spec.claimRef.uid} {.status.phase}; {end}")
	}
	untouched := state()
	wantUntouched := func() {
		s.Helper()
		if now, left := state(), s.kubectl("get", "pods,pvc", "--output=name"); now != untouched || strings.Contains(left, "berth-adopt") {
			s.Fatalf("the claim and its volume were %s\nand are %s\nbeside %s", untouched, now, left)
		}
	}

	const data = "data --class SCENE --to node-a"
	s.pod("user", s.a, using("data"))
	s.awaitReady("user")
	s.want(s.adopt(2, "", data), "used by pod user")
	s.kubectl("delete", "pod", "user")
	s.want(s.adopt(2, "", "data --class SCENE-other"), "not berth's")
	s.want(s.adopt(2, "", "data --class SCENE"), "which node has the data")
	s.want(s.adopt(2, "", data+" --size 1Gi"), "has room for 1Gi")
	s.want(s.adopt(2, "", "raw-db-0 --class SCENE --to node-b"), "cannot be mounted on node-b")
	s.want(s.adopt(2, "", data+" --privileged"), "PodSecurity")
	s.want(s.adopt(0, "", data+" --dry-run"), "would adopt", "image berth")
	wantUntouched()

	s.adopt(killed, failpoint.AdoptFenced, data)
	s.want(s.adopt(0, "", "data --cancel"), "as before")
	wantUntouched()

	// A pod that is put on a node by hand cannot mount the claim, but it cannot be told from one that was just in time.
	s.adopt(killed, failpoint.AdoptFenced, data)
	s.pod("intruder", s.a, using("data"))
	s.awaitWaiting("intruder", "data")
	s.want(s.adopt(1, "", data), "pod intruder began to use claim data", "as before")
	s.kubectl("delete", "pod", "intruder")
	wantUntouched()

	ballast := filepath.Join(dir, "base", "ballast")
	stamp := must(os.Stat(filepath.Dir(ballast))).ModTime()
	s.check(os.WriteFile(ballast, bytes.Repeat(blocks, 3), 0o600))
	s.want(s.adopt(1, "", data), "larger --size", "as before")
	s.check(errors.Join(os.Remove(ballast), os.Chtimes(filepath.Dir(ballast), stamp, stamp)))
	wantUntouched()

	// A workload that comes back too early waits, and then gets the copy.
	s.adopt(killed, failpoint.AdoptStarted, data)
	s.apply(`{apiVersion: v1, kind: Pod, metadata: {name: early}, spec: {` + using("data") + `}}`)
	for _, point := range []failpoint.Point{failpoint.AdoptVerified, failpoint.AdoptReserved, failpoint.AdoptDeleted, failpoint.AdoptReplaced} {
		s.adopt(killed, point, data)
	}
	s.want(s.adopt(2, "", "data --cancel"), "finish the adoption")
	s.want(s.adopt(0, "", data), "claim data adopted", "5 files")
	s.awaitReady("early")
	testbed.WantEqual(s, "the copy", s.shell("early", "cd /data; "+describe), strings.TrimSpace(before))
	s.want(s.shell("early", "grep ' /data ' /proc/mounts"), "/dev/loop")
	s.want(state(), `{"app":"shop"}`, `"example.com/note":"kept"`, "berth.io/adopted-as", "Retain", "Released")
	s.want(s.kubectl("get", "pv", s.kubectl("get", "pvc", "data", "--output=jsonpath={.spec.volumeName}")), "Delete", "Bound")
	s.awaitOutput([]string{"get", "volumes.berth.io", "--output=jsonpath={.items[*].status.claim}"}, s.name+"/data")
	s.want(s.adopt(2, "", data), "already berth's")

	// A StatefulSet that finds no claim makes its own, which gets the copy too. One that is too large for it is an error.
	s.adopt(killed, failpoint.AdoptDeleted, "raw-db-0 --class SCENE")
	s.kubectl("wait", "--for=delete", "pvc/raw-db-0")
	s.apply(`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: raw-db-0},
  spec: {storageClassName: SCENE-other, volumeMode: Block, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}`)
	s.want(s.adopt(1, "", "raw-db-0 --class SCENE"), "does not have the data")
	s.kubectl("delete", "pvc", "raw-db-0")
	s.apply(`{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: db}, spec: {selector: {matchLabels: {app: db}},
  volumeClaimTemplates: [{metadata: {name: raw}, spec: {storageClassName: SCENE-other, volumeMode: Block, accessModes: [ReadWriteOnce], resources: {requests: {storage: 8Mi}}}}],
  template: {metadata: {labels: {app: db}}, spec: {containers: [{name: c, IMAGE, command: [sh, -c, 'IDLE'], volumeDevices: [{name: raw, devicePath: /dev/raw}]}]}}}}`)
	s.awaitReady("db-0")
	s.want(s.adopt(0, "", "raw-db-0 --class SCENE"), "adopted", "made claim raw-db-0 again first")
	s.want(s.shell("db-0", "sha256sum /dev/raw"), fmt.Sprintf("%x", sha256.Sum256(blocks)))

	if left := s.kubectl("get", "pods,pvc,pv", "--output=yaml"); strings.Contains(left, "berth-adopt") || strings.Contains(left, "berth.io/adopti") {
		s.Errorf("the adoptions have left something behind:\n%s", left)
	}
	testbed.WantEqual(s, "the old volume", testbed.Command(s, "sh", "-ec", `cd "$0"; `+describe, dir), before)
}

// Package fusepod writes the manifests of pods that mount FUSE filesystems, with Debian's programs.
// Unless a caller adds to them, Pod Security's "restricted" admits them all.
package fusepod

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"berth.io/berth/internal/testbed"
)

// Image is in bin/fuse.tar, and has those programs, a server for S3, and test/fuse/tenant.
const Image = "localhost/berth-fuse:1"

// Fields of a container.
const (
	Limit   = "resources: {limits: {berth.io/fuse: 1}}"
	Sidecar = "restartPolicy: Always"
	// Sharing mounts Volume at /data.
	Sharing = "volumeMounts: [{name: data, mountPath: /data, mountPropagation: HostToContainer}]"
)

// Volume is the field of a pod that has a volume for shared mounts.
const Volume = "volumes: [{name: data, csi: {driver: fuse.berth.io}}]"

// Idle is a script that runs until it is told to stop.
const Idle = "trap 'exit 0' TERM; sleep 9999 & wait"

// Container returns one that runs a script with no capabilities, unless fields have a securityContext.
func Container(name, script string, fields ...string) string {
	if !strings.Contains(strings.Join(fields, ""), "securityContext") {
		fields = append(fields, "securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}")
	}
	return fmt.Sprintf("{name: %s, image: %q, command: [sh, -ec, %q], %s}", name, Image, script, strings.Join(fields, ", "))
}

// Pod returns a document for a pod of user 1000 under the default seccomp profile, with those fields in its spec.
func Pod(name string, spec ...string) string {
	const security = "securityContext: {runAsUser: 1000, runAsGroup: 1000, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}"
	return fmt.Sprintf("---\n{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {%s, %s}}\n", name, security, strings.Join(spec, ", "))
}

// Containers returns that field of a pod.
func Containers(all ...string) string { return "containers: [" + strings.Join(all, ", ") + "]" }

// Sidecars returns the field of a pod's init containers.
func Sidecars(all ...string) string { return "initContainers: [" + strings.Join(all, ", ") + "]" }

// Mounted is the field that keeps a container from counting as started until it has a mount at path.
func Mounted(path string) string {
	return fmt.Sprintf(`startupProbe: {exec: {command: [grep, -q, " %s fuse", /proc/mounts]}, periodSeconds: 1, timeoutSeconds: 60, failureThreshold: 600}`, path)
}

const (
	s3Server = "gofakes3 -quiet -backend memory -host 127.0.0.1:9000 -initialbucket my-bucket"
	awaitS3  = "until nc 127.0.0.1 9000 </dev/null; do sleep 0.1; done"
)

// Program is a FUSE program.
type Program struct {
	Name string
	// Type is its filesystem's.
	Type string
	// Prepare starts its server on the pod's loopback interface, if it has one. Mount mounts at /tmp/m, and returns.
	Prepare, Mount string
}

// Programs has one or more for each of bazil, go-fuse, libfuse 2 and libfuse 3.
var Programs = []Program{
	{"bindfs", "fuse", "mkdir /tmp/source", "bindfs /tmp/source /tmp/m"},
	{"gocryptfs", "fuse.gocryptfs", "mkdir /tmp/cipher; echo secret > /tmp/key; gocryptfs -q -init -scryptn 10 -passfile /tmp/key /tmp/cipher",
		"gocryptfs -q -nosyslog -passfile /tmp/key /tmp/cipher /tmp/m"},
	{"rclone", "fuse.rclone", s3Server + " & " + awaitS3,
		"rclone mount --daemon --config= --s3-provider Other --s3-endpoint http://127.0.0.1:9000 --s3-access-key-id a --s3-secret-access-key b :s3:my-bucket /tmp/m"},
	{"s3fs", "fuse.s3fs", s3Server + " & " + awaitS3 + "; echo a:b > /tmp/key; chmod 600 /tmp/key",
		"s3fs my-bucket /tmp/m -o passwd_file=/tmp/key,url=http://127.0.0.1:9000,use_path_request_style"},
	{"sshfs", "fuse.sshfs", "mkdir /tmp/source; rclone serve sftp -q --config= --no-auth --addr 127.0.0.1:2022 /tmp/source & " +
		"until ssh-keyscan -p 2022 127.0.0.1 > /tmp/hosts; do sleep 0.1; done",
		"sshfs -p 2022 -o UserKnownHostsFile=/tmp/hosts 127.0.0.1:/ /tmp/m"},
}

// Pod returns a pod, named after the program, that writes through one mount, and reads that through a second.
func (p Program) Pod() string {
	script := strings.Join([]string{
		"grep -E '^(Uid|CapBnd|NoNewPrivs|Seccomp):' /proc/self/status", "mkdir /tmp/m", p.Prepare,
		p.Mount, "grep ' /tmp/m ' /proc/mounts", "echo kept > /tmp/m/file", "fusermount -u /tmp/m", `echo "bare: [$(ls /tmp/m)]"`,
		p.Mount, `echo "read: $(cat /tmp/m/file)"`, "fusermount3 -u /tmp/m",
	}, "\n")
	return Pod(p.Name, "restartPolicy: Never", Containers(Container("main", script, Limit)))
}

// Example returns an example's manifests with Image for each image, and with a server for its bucket in the pod.
func Example(t testing.TB, name string) string {
	text, err := os.ReadFile(filepath.Join(testbed.Checkout(), "examples", name))
	testbed.Check(t, err)
	const serving = `startupProbe: {exec: {command: [sh, -c, "nc 127.0.0.1 9000 </dev/null"]}, periodSeconds: 1, timeoutSeconds: 60, failureThreshold: 600}`
	return strings.NewReplacer(
		"docker.io/rclone/rclone:1.71", Image, "docker.io/library/busybox:1.37", Image, "https://s3.example.com", "http://127.0.0.1:9000",
		"  initContainers:\n", "  initContainers:\n    - "+Container("server", "exec "+s3Server, Sidecar, serving)+"\n",
	).Replace(string(text))
}

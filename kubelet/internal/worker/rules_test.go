package worker_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet/internal/testbed/stubnode"
)

func TestADeletedPodIsAsReadyAsItsProbeSaysUntilItEnds(t *testing.T) {
	n := newNode(t)
	var stopping, unready atomic.Bool
	var probes atomic.Int32
	exit := make(chan struct{})
	end := sync.OnceFunc(func() { close(exit) })
	defer end()
	n.Stub.Intercept(func(request any) (any, error) {
		switch request := request.(type) {
		case *runtimeapi.StopContainerRequest:
			stopping.Store(true)
			<-exit
		case *runtimeapi.ExecSyncRequest:
			if request.Cmd[0] == "ready" && stopping.Load() {
				probes.Add(1)
			}
			if request.Cmd[0] == "ready" && unready.Load() || request.Cmd[0] == "alive" && stopping.Load() {
				return &runtimeapi.ExecSyncResponse{ExitCode: 1}, nil
			}
		}
		return nil, nil
	})
	w := n.running(`terminationGracePeriodSeconds: 9999, containers: [{name: db,
		readinessProbe: {periodSeconds: 1, failureThreshold: 1, exec: {command: [ready]}},
		livenessProbe: {periodSeconds: 1, failureThreshold: 1, exec: {command: [alive]}}}]`)
	deleted := w.Pod().DeepCopy()
	deleted.DeletionTimestamp = new(metav1.Now())
	w.Update(deleted)
	n.await("two probes during the stop", func() bool { return probes.Load() >= 2 })
	if s := w.Status(); !stubnode.Ready(s) {
		t.Errorf("a pod that still serves is %v", &s)
	}
	unready.Store(true)
	w.Await(func(s corev1.PodStatus) bool { return !stubnode.Ready(s) })
	unready.Store(false)
	w.Await(stubnode.Ready)
	if end(); !w.Wait() || stubnode.Ready(w.Status()) {
		t.Error("the pod was not removed, or is still ready")
	}
}

func TestARuleThatRestartsAllContainersKillsThemWithoutTheirHooks(t *testing.T) {
	n := newNode(t)
	w := n.running(`restartPolicy: Never, containers: [{name: db, lifecycle: {preStop: {exec: {command: [flush]}}}},
		{name: cause, restartPolicy: Never, restartPolicyRules: [{action: RestartAllContainers, exitCodes: {operator: In, values: [42]}}]}]`)
	n.Stub.Exit("cause", 42)
	w.Await(restarted)
	n.wantHistory("start db", "start cause", "kill db", "start db", "start cause")
}

func TestAPodRunsOnlyUnderTheHandlerOfItsRuntimeClass(t *testing.T) {
	n := newNode(t)
	n.Handlers = map[string]string{"sandboxed": "runsc"}
	handlers := make(chan string, 2)
	n.Stub.Intercept(func(request any) (any, error) {
		if run, ok := request.(*runtimeapi.RunPodSandboxRequest); ok {
			handlers <- run.RuntimeHandler
		}
		return nil, nil
	})
	s := n.Start(stubnode.Pod(t, "lost", "runtimeClassName: gone, "+database)).Await(func(s corev1.PodStatus) bool { return s.Reason == "FailedCreatePodSandBox" })
	if s.Phase != corev1.PodPending || !strings.Contains(s.Message, "RuntimeClass gone") {
		t.Errorf("a pod without its class is %s: %s", s.Phase, s.Message)
	}
	n.running("runtimeClassName: sandboxed, " + database)
	testbed.WantEqual(t, "the handler", <-handlers, "runsc")
	n.wantHistory("start db")
}

func TestAPodIsToldIfItCannotHaveTheClustersResolvers(t *testing.T) {
	for _, c := range []struct {
		fields  string
		servers []string
		told    bool
	}{
		{fields: "dnsPolicy: ClusterFirst", told: true},
		{fields: "dnsPolicy: ClusterFirstWithHostNet, hostNetwork: true", told: true},
		{fields: "dnsPolicy: ClusterFirst, hostNetwork: true"},
		{fields: "dnsPolicy: Default"},
		{fields: "dnsPolicy: ClusterFirst", servers: []string{"10.96.0.10"}},
	} {
		t.Run(c.fields, func(t *testing.T) {
			n := newNode(t)
			n.NeedsClusterDNS, n.Names.Servers = true, c.servers
			n.running(c.fields + ", " + database)
			testbed.WantEqual(t, "the event", slices.Contains(n.Events(), "MissingClusterDNS"), c.told)
		})
	}
}

func TestTheNodesCredentialsPullForEveryPod(t *testing.T) {
	const spec = "containers: [{name: db, image: 'registry.test/private:1'}]"
	n := newNode(t)
	n.Secrets = map[string]*corev1.Secret{"other": {Type: corev1.SecretTypeOpaque}}
	n.CredentialFiles = []string{filepath.Join(n.Dir, "config.json")}
	testbed.Check(t, os.WriteFile(n.CredentialFiles[0], []byte(`{"auths": {"registry.test": {"username": "node", "password": "x"}}}`), 0o600))
	n.Stub.Intercept(func(request any) (any, error) {
		if pull, ok := request.(*runtimeapi.PullImageRequest); ok && strings.Contains(pull.Image.Image, "private") != (pull.Auth.GetUsername() == "node") {
			return nil, errors.New("access denied")
		}
		return nil, nil
	})
	n.Start(stubnode.Pod(t, "first", "imagePullSecrets: [{name: other}], "+spec)).Await(stubnode.Ready)
	n.running(spec)
	// A login that the registry no longer accepts does not keep a public image away.
	n.Start(stubnode.Pod(t, "third", "containers: [{name: db, image: 'registry.test/public:1'}]")).Await(stubnode.Ready)
	n.wantHistory("pull registry.test/private:1", "start db", "start db", "pull registry.test/public:1", "start db")
}

func TestAMountInsideAConfigMapFindsItsDirectory(t *testing.T) {
	n := newNode(t)
	n.running(`volumes: [{name: settings, configMap: {name: gone, optional: true}}, {name: scratch, emptyDir: {}}],
		containers: [{name: db, volumeMounts: [{name: scratch, mountPath: /run/db/a/sockets}, {name: settings, mountPath: /run/db/}, {name: scratch, mountPath: /run/dbx}]}]`)
	made, err := filepath.Glob(filepath.Join(n.Volumes.PodDir("p"), "volumes/*/settings/[^.]*/*"))
	testbed.Check(t, err)
	if len(made) != 1 || !strings.HasSuffix(made[0], "/settings/a/sockets") {
		t.Errorf("the volume has %q", made)
	}
}

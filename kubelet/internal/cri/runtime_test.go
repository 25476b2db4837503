package cri_test

import (
	"context"
	"errors"
	"maps"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/host/cgroup"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet/internal/cri"
	"berth.io/berth/kubelet/internal/lifecycle"
	"berth.io/berth/kubelet/internal/probe"
	"berth.io/berth/kubelet/internal/testbed/stubnode"
)

// answer has the runtime give one kind of request that reply.
func answer[Request any](n *stubnode.Node, reply any, err error) {
	n.Stub.Intercept(func(request any) (any, error) {
		if _, ok := request.(Request); ok {
			return reply, err
		}
		return nil, nil
	})
}

// configsOf returns what the runtime is given for a pod's sandbox and its first container.
func configsOf(t *testing.T, spec string, image *runtimeapi.Image) (*runtimeapi.PodSandboxConfig, *runtimeapi.ContainerConfig, error) {
	n, pod := stubnode.New(t), stubnode.Pod(t, "p", spec)
	n.Runtime.SELinux = true
	answer[*runtimeapi.ImageStatusRequest](n, &runtimeapi.ImageStatusResponse{Image: image}, nil)
	found, _, err := n.Runtime.FindImage(t.Context(), stubnode.Image)
	testbed.Check(t, err)
	requests := make(chan *runtimeapi.CreateContainerRequest, 1)
	n.Stub.Intercept(func(request any) (any, error) {
		if create, ok := request.(*runtimeapi.CreateContainerRequest); ok {
			requests <- create
		}
		return nil, nil
	})
	_, err = n.Runtime.CreateContainer(t.Context(), cri.ContainerSpec{
		Sandbox: cri.SandboxSpec{Pod: pod, Hostname: "p"}, Container: &pod.Spec.Containers[0], Image: found, SeccompDir: "/profiles",
	})
	if err != nil {
		return nil, nil, err
	}
	create := <-requests
	return create.SandboxConfig, create.Config, nil
}

func TestAContainersUserComesFromItselfThenItsPodThenItsImage(t *testing.T) {
	plain, numbered, named := &runtimeapi.Image{}, &runtimeapi.Image{Uid: &runtimeapi.Int64Value{Value: 70}}, &runtimeapi.Image{Username: "postgres"}
	for _, c := range []struct {
		pod, own      string
		image         *runtimeapi.Image
		uid           int64
		name, refusal string
	}{
		{image: plain}, {image: numbered, uid: 70}, {image: named, name: "postgres"},
		{pod: "runAsUser: 1", image: numbered, uid: 1},
		{pod: "runAsUser: 1", own: "runAsUser: 0", image: numbered},
		{pod: "runAsNonRoot: true", image: numbered, uid: 70},
		{pod: "runAsNonRoot: true", own: "runAsNonRoot: false", image: plain},
		{pod: "runAsNonRoot: true", image: plain, refusal: "would run as root"},
		{pod: "runAsNonRoot: true", own: "runAsUser: 0", image: numbered, refusal: "would run as root"},
		{pod: "runAsNonRoot: true", image: named, refusal: `"postgres" is not a number`},
	} {
		_, config, err := configsOf(t, "securityContext: {"+c.pod+"}, containers: [{name: c, securityContext: {"+c.own+"}}]", c.image)
		testbed.WantError(t, err, c.refusal)
		_, final := errors.AsType[cri.ConfigError](err)
		if got := config.GetLinux().GetSecurityContext(); got.GetRunAsUser().GetValue() != c.uid || got.GetRunAsUsername() != c.name || final != (err != nil) {
			t.Errorf("%+v: got %v, %v", c, got, err)
		}
	}
}

func TestASecurityContextReachesTheRuntimeWhole(t *testing.T) {
	_, config, err := configsOf(t, `securityContext: {fsGroup: 5, supplementalGroups: [4], runAsGroup: 3, seccompProfile: {type: RuntimeDefault}},
		containers: [{name: c, securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false,
			capabilities: {add: [cap_chown], drop: [CAP_NET_RAW]}, seccompProfile: {type: Localhost, localhostProfile: ../../etc/strict.json}}}]`, &runtimeapi.Image{})
	testbed.Check(t, err)
	s := config.Linux.SecurityContext
	testbed.WantEqual(t, "the groups", append(s.SupplementalGroups, s.RunAsGroup.Value), []int64{4, 5, 3})
	testbed.WantEqual(t, "added", s.Capabilities.AddCapabilities, []string{"CHOWN"})
	testbed.WantEqual(t, "dropped from a pod with no cgroup", s.Capabilities.DropCapabilities, []string{"NET_RAW", "MKNOD"})
	testbed.WantEqual(t, "the profile, which stays in its directory", s.Seccomp.LocalhostRef, "/profiles/etc/strict.json")
	if !s.ReadonlyRootfs || !s.NoNewPrivs || s.Privileged || !slices.Contains(s.MaskedPaths, "/proc/kcore") || !slices.Contains(s.ReadonlyPaths, "/proc/sys") {
		t.Errorf("the context is %v", s)
	}
}

func TestAContainerTakesItsPodsPIDNamespaceAndAVisibleSandboxIsFiltered(t *testing.T) {
	for fields, want := range map[string]runtimeapi.NamespaceMode{
		"shareProcessNamespace: false": runtimeapi.NamespaceMode_CONTAINER,
		"shareProcessNamespace: true":  runtimeapi.NamespaceMode_POD,
		"hostPID: true":                runtimeapi.NamespaceMode_NODE,
	} {
		sandbox, config, err := configsOf(t, fields+", containers: [{name: c}]", &runtimeapi.Image{})
		testbed.Check(t, err)
		testbed.WantEqual(t, "the sandbox with "+fields, sandbox.Linux.SecurityContext.NamespaceOptions.Pid, want)
		testbed.WantEqual(t, "the container with "+fields, config.Linux.SecurityContext.NamespaceOptions.Pid, want)
		testbed.WantEqual(t, "a filter with "+fields, sandbox.Linux.SecurityContext.Seccomp != nil, want != runtimeapi.NamespaceMode_CONTAINER)
	}
}

func TestAContainersSELinuxOptionsReplaceItsPods(t *testing.T) {
	label := func(o *runtimeapi.SELinuxOption) [4]string {
		return [4]string{o.GetUser(), o.GetRole(), o.GetType(), o.GetLevel()}
	}
	pods := [4]string{"u", "r", "t", "s0:c1"}
	for own, want := range map[string][4]string{"": pods, "seLinuxOptions: {type: spc_t}": {"", "", "spc_t", ""}} {
		sandbox, config, err := configsOf(t, `securityContext: {seLinuxOptions: {user: u, role: r, type: t, level: "s0:c1"}},
			containers: [{name: c, securityContext: {`+own+`}}]`, &runtimeapi.Image{})
		testbed.Check(t, err)
		testbed.WantEqual(t, "the sandbox's label", label(sandbox.Linux.SecurityContext.SelinuxOptions), pods)
		testbed.WantEqual(t, "the container's label", label(config.Linux.SecurityContext.SelinuxOptions), want)
	}
}

func TestOnlyAPodWithItsOwnNetworkGetsAHostnameAndPortMappings(t *testing.T) {
	const containers = "containers: [{name: c, ports: [{containerPort: 53, hostPort: 53, protocol: UDP}, {containerPort: 80}]}]"
	own, _, err := configsOf(t, containers, &runtimeapi.Image{})
	testbed.Check(t, err)
	if own.Hostname != "p" || len(own.PortMappings) != 1 || own.PortMappings[0].Protocol != runtimeapi.Protocol_UDP || own.PortMappings[0].HostPort != 53 {
		t.Errorf("the sandbox is %v", own)
	}
	host, _, err := configsOf(t, "hostNetwork: true, "+containers, &runtimeapi.Image{})
	testbed.Check(t, err)
	if host.Hostname != "" || host.PortMappings != nil || host.Linux.SecurityContext.NamespaceOptions.Network != runtimeapi.NamespaceMode_NODE {
		t.Errorf("with hostNetwork the sandbox is %v", host)
	}
}

func TestAKubeletSeesOnlyItsOwnPodsWhateverTheirLabelsSay(t *testing.T) {
	n := stubnode.New(t)
	other, err := cri.Dial(n.Socket, "/other")
	testbed.Check(t, err)
	defer other.Close()
	theirs := stubnode.Pod(t, "theirs", "")
	theirs.Labels = map[string]string{"berth.io/kubelet": n.Dir, "io.kubernetes.pod.uid": "ours"}
	testbed.Check(t, other.RunSandbox(t.Context(), cri.SandboxSpec{Pod: theirs}), n.Runtime.RunSandbox(t.Context(), cri.SandboxSpec{Pod: stubnode.Pod(t, "ours", "")}))
	pods, err := n.Runtime.Pods(t.Context())
	testbed.Check(t, err)
	testbed.WantEqual(t, "the pods", slices.Collect(maps.Keys(pods)), []types.UID{"ours"})
	if names, err := n.Runtime.ForeignPods(t.Context()); len(names) > 0 || err != nil {
		t.Errorf("another berth's pods pass for upstream kubelet's: %v, %v", names, err)
	}
}

func TestRunsAreNewestFirstAndOneInDoubtMayStillBeWriting(t *testing.T) {
	n, pod, ctx := stubnode.New(t), stubnode.Pod(t, "p", "containers: [{name: c}]"), t.Context()
	testbed.Check(t, n.Runtime.RunSandbox(ctx, cri.SandboxSpec{Pod: pod}))
	for _, attempt := range []uint32{1, 2, 0} {
		_, err := n.Runtime.CreateContainer(ctx, cri.ContainerSpec{Sandbox: cri.SandboxSpec{Pod: pod}, Container: &pod.Spec.Containers[0], Attempt: attempt, Round: 7})
		testbed.Check(t, err)
	}
	state, err := n.Runtime.Observe(ctx, "p")
	testbed.Check(t, err)
	testbed.WantEqual(t, "the runs", len(state.Runs["c"]), 3)
	for i, run := range state.Runs["c"] {
		if run.Attempt != uint32(2-i) || run.Round != 7 || run.Image != stubnode.Image || run.Stage != lifecycle.Created {
			t.Errorf("run %d is %+v", i, run)
		}
	}
	answer[*runtimeapi.ContainerStatusRequest](n, &runtimeapi.ContainerStatusResponse{Status: &runtimeapi.ContainerStatus{
		Metadata: &runtimeapi.ContainerMetadata{Name: "c"}, State: runtimeapi.ContainerState_CONTAINER_UNKNOWN,
	}}, nil)
	state, err = n.Runtime.Observe(ctx, "p")
	testbed.Check(t, err)
	if run := state.Last("c"); run.Stage != lifecycle.Running || !run.Unhealthy {
		t.Errorf("a run in an unknown state is %+v", run)
	}
}

func TestWhatIsGoneHasStoppedButARuntimeThatIsDownProvesNothing(t *testing.T) {
	n := stubnode.New(t)
	testbed.Check(t, n.Runtime.StopContainer(t.Context(), "gone", 0), n.Runtime.StopSandbox(t.Context(), "gone"), n.Runtime.AwaitExit(t.Context(), "gone"))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	n.Stub.Intercept(func(request any) (any, error) {
		if _, ok := request.(*runtimeapi.ContainerStatusRequest); ok {
			time.AfterFunc(20*time.Millisecond, cancel)
		}
		return nil, status.Error(codes.Unavailable, "restarting")
	})
	testbed.WantError(t, n.Runtime.StopContainer(ctx, "gone", 0), "restarting")
	testbed.WantError(t, n.Runtime.AwaitExit(ctx, "gone"), "canceled")
}

func TestAChangeThatHasBegunIsNotCancelled(t *testing.T) {
	n, spec := stubnode.New(t), cri.SandboxSpec{Pod: stubnode.Pod(t, "p", "")}
	ctx, cancel := context.WithCancel(t.Context())
	n.Stub.Intercept(func(any) (any, error) { cancel(); return nil, nil })
	testbed.Check(t, n.Runtime.RunSandbox(ctx, spec))
	testbed.WantError(t, n.Runtime.RunSandbox(ctx, spec), "canceled")
	sandboxes, _ := n.Stub.Holds()
	testbed.WantEqual(t, "the sandboxes", sandboxes, 1)
}

func TestAProbeFailsOnlyIfItsCommandRan(t *testing.T) {
	n := stubnode.New(t)
	for _, c := range []struct {
		reply       any
		err         error
		want        string
		unavailable bool
	}{
		{reply: &runtimeapi.ExecSyncResponse{}},
		{reply: &runtimeapi.ExecSyncResponse{ExitCode: 2, Stderr: []byte("not ready\n")}, want: "exited with 2: not ready"},
		{err: status.Error(codes.DeadlineExceeded, ""), want: "timed out"},
		{err: status.Error(codes.Unavailable, "restarting"), want: "restarting", unavailable: true},
	} {
		answer[*runtimeapi.ExecSyncRequest](n, c.reply, c.err)
		err := n.Runtime.ExecSync(t.Context(), "id", []string{"check"}, time.Second)
		testbed.WantError(t, err, c.want)
		testbed.WantEqual(t, c.want+" is the runtime's fault", errors.Is(err, probe.ErrUnavailable), c.unavailable)
	}
}

func TestTheCgroupDriverOfAnOldContainerdIsInItsConfiguration(t *testing.T) {
	n := stubnode.New(t)
	const runtimes = `"runtimes": {"runc": {"options": {"SystemdCgroup": true}}, "kata": {}}`
	for config, want := range map[string]cgroup.Driver{
		`{"containerd": {"defaultRuntimeName": "runc", ` + runtimes + `}}`: cgroup.Systemd,
		`{"containerd": {"defaultRuntimeName": "kata", ` + runtimes + `}}`: cgroup.Cgroupfs,
		"": cgroup.Cgroupfs,
	} {
		answer[*runtimeapi.StatusRequest](n, &runtimeapi.StatusResponse{Info: map[string]string{"config": config}}, nil)
		if got, err := n.Runtime.CgroupDriver(t.Context()); got != want || err != nil {
			t.Errorf("%s gives %s, %v", config, got, err)
		}
	}
}

func TestCDIIsLeftOnlyToARuntimeThatIsKnownToResolveIt(t *testing.T) {
	n := stubnode.New(t)
	for version, want := range map[[2]string]bool{{"containerd", "v1.7.2"}: false, {"containerd", "1.6.20~ds1"}: false, {"containerd", "v2.0.0"}: true, {"cri-o", "1.30"}: true, {"other", "3"}: false} {
		answer[*runtimeapi.VersionRequest](n, &runtimeapi.VersionResponse{RuntimeName: version[0], RuntimeVersion: version[1]}, nil)
		testbed.WantEqual(t, version[0]+" "+version[1], n.Runtime.HasCDI(t.Context()), want)
	}
}

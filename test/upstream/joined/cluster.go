// Package joined runs a real control plane for a test, with real berth nodes that
// join it from network namespaces of their own. It stands in for no part of
// either. A package that uses it calls testbed.Main, and runs one Cluster at a time.
package joined

import (
	"bytes"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/controlplane"
)

const (
	// Namespace is where the chart is installed.
	Namespace = "berth-system"
	// Gateway is the address of the test, and of the API server, on the nodes' network.
	Gateway = "10.99.0.1"
	// BootstrapToken lets a node join.
	BootstrapToken = "abcdef.0123456789abcdef"

	lan = "lan"
)

// controllers leaves out those of Deployments and DaemonSets, so the chart's pods are never made.
var controllers = []string{
	"certificatesigningrequest-approving", "certificatesigningrequest-signing", "root-ca-certificate-publisher", "serviceaccount", "namespace",
	"node-ipam", "node-lifecycle", "taint-eviction", "garbage-collector", "pod-garbage-collector", "job", "statefulset", "resourceclaim",
	"persistentvolume-binder", "persistentvolumeclaim-protection", "persistentvolume-protection", "ephemeral-volume", "persistentvolume-attach-detach",
}

// Cluster is a control plane with the Node authorizer, NodeRestriction, the stock
// scheduler and berth's chart.
type Cluster struct {
	Plane *controlplane.ControlPlane
	// Admin, API and Kubeconfig may do anything.
	Admin      *kubernetes.Clientset
	API        *kube.Client
	Kubeconfig string
	Nodes      []*Node
	// NetworkFlags are given to each berth that starts. At first they ask for the bridge, since the cluster has no network of its own.
	NetworkFlags []string

	// t owns every process, so that one restarted in a subtest outlives it.
	t    testing.TB
	home string
}

// Start returns a cluster with no nodes. Flags are added to kube-controller-manager's.
func Start(t testing.TB, flags ...string) *Cluster {
	t.Helper()
	ip(t, "link add "+lan+" type bridge", "address add "+Gateway+"/24 dev "+lan, "link set "+lan+" up")
	t.Cleanup(func() { ip(t, "link delete "+lan) })
	plane := controlplane.Start(t, "--bind-address=0.0.0.0", "--enable-admission-plugins=NodeRestriction",
		"--enable-bootstrap-token-auth", "--kubelet-preferred-address-types=InternalIP")
	admin := plane.Admin(t)
	api, err := kube.New(admin)
	must(t, err)
	c := &Cluster{Plane: plane, Admin: kubernetes.NewForConfigOrDie(admin), API: api, Kubeconfig: controlplane.Kubeconfig(t, admin), t: t, home: t.TempDir()}
	c.NetworkFlags = []string{"--network=bridge"}

	certificate, key := plane.AuthorityFiles(t)
	c.launch("tools/kube-scheduler", controlplane.Kubeconfig(t, plane.User(t, "system:kube-scheduler")))
	c.launch("tools/kube-controller-manager", controlplane.Kubeconfig(t, plane.User(t, "system:kube-controller-manager")), append([]string{
		"--use-service-account-credentials", "--controllers=" + strings.Join(controllers, "-controller,") + "-controller",
		"--root-ca-file=" + certificate, "--cluster-signing-cert-file=" + certificate, "--cluster-signing-key-file=" + key,
		"--allocate-node-cidrs", "--cluster-cidr=10.244.0.0/16", "--flex-volume-plugin-dir=" + t.TempDir(),
	}, flags...)...)
	c.Apply(t, bootstrap())
	c.helm(t, "install", "--create-namespace")
	return c
}

// helm runs a command that takes the release and the chart.
func (c *Cluster) helm(t testing.TB, args ...string) {
	t.Helper()
	helm := exec.Command(testbed.Built(t, "tools/helm"), append(args, "berth", filepath.Join(testbed.Checkout(), "charts", "berth"),
		"--kubeconfig="+c.Kubeconfig, "--namespace="+Namespace, "--set=image=berth", "--set=backups.hooks=true")...)
	helm.Env = []string{"HOME=" + c.home}
	if out, err := helm.CombinedOutput(); err != nil {
		t.Fatalf("helm %s: %v\n%s", args[0], err, out)
	}
}

// InstallDrainWebhook upgrades the chart with its webhook on, and returns the controller's flag for it.
// No proxy runs, so the test takes the address of the webhook's Service for itself.
func (c *Cluster) InstallDrainWebhook(t testing.TB) (flag string) {
	t.Helper()
	c.helm(t, "upgrade", "--set=drainWebhook=true")
	service, err := c.API.Services.In(Namespace).Get(t.Context(), "berth-drain")
	must(t, err)
	ip(t, "address replace "+service.Spec.ClusterIP+"/32 dev "+lan)
	return fmt.Sprintf("--drain-webhook=%s:%d", service.Spec.ClusterIP, service.Spec.Ports[0].Port)
}

// bootstrap is what kubeadm makes so that nodes can join.
func bootstrap() string {
	id, secret, _ := strings.Cut(BootstrapToken, ".")
	var text strings.Builder
	fmt.Fprintf(&text, `{apiVersion: v1, kind: Secret, type: bootstrap.kubernetes.io/token, metadata: {namespace: kube-system, name: bootstrap-token-%s},
  stringData: {token-id: %[1]s, token-secret: %s, usage-bootstrap-authentication: "true"}}`, id, secret)
	for role, subject := range map[string]string{
		"system:node-bootstrapper": "Group, name: 'system:bootstrappers'",
		"system:certificates.k8s.io:certificatesigningrequests:nodeclient":     "Group, name: 'system:bootstrappers'",
		"system:certificates.k8s.io:certificatesigningrequests:selfnodeclient": "Group, name: 'system:nodes'",
		"system:kubelet-api-admin": "User, name: " + controlplane.KubeletClient,
	} {
		fmt.Fprintf(&text, `
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: 'joining:%s'},
  roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: '%[1]s'}, subjects: [{kind: %s}]}`, role, subject)
	}
	return "---\n" + text.String()
}

func (c *Cluster) launch(program, kubeconfig string, flags ...string) *controlplane.Process {
	p := controlplane.Launch(c.t, program, append(flags,
		"--leader-elect=false", "--secure-port=0", "--kube-api-qps=200", "--kube-api-burst=400", "--kubeconfig="+kubeconfig)...)
	c.t.Cleanup(func() {
		if c.t.Failed() {
			c.t.Logf("%s:\n%s", program, p.Log())
		}
	})
	return p
}

// account returns a kubeconfig of one of the chart's service accounts.
func (c *Cluster) account(name string) string {
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{ExpirationSeconds: new(int64(24 * 3600))}}
	reply, err := c.Admin.CoreV1().ServiceAccounts(Namespace).CreateToken(c.t.Context(), name, request, metav1.CreateOptions{})
	must(c.t, err)
	return controlplane.Kubeconfig(c.t, c.Plane.Bearer(reply.Status.Token))
}

// StartScheduler runs berth-scheduler.
func (c *Cluster) StartScheduler() *controlplane.Process {
	return c.launch("berth-scheduler", c.account("berth-scheduler"))
}

// Command returns a command of kubectl, as the administrator.
func (c *Cluster) Command(args ...string) *exec.Cmd {
	cmd := exec.Command(testbed.Built(c.t, "tools/kubectl"), slices.Concat([]string{"--kubeconfig=" + c.Kubeconfig}, args)...)
	cmd.Env = []string{"HOME=" + c.home}
	return cmd
}

// Kubectl runs kubectl with that standard input, and returns its output, trimmed.
func (c *Cluster) Kubectl(stdin string, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := c.Command(args...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(stdin), &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("kubectl %q: %w: %s", args, err, &stderr)
	}
	return strings.TrimSpace(string(out)), err
}

// Apply applies manifests.
func (c *Cluster) Apply(t testing.TB, manifests string, flags ...string) {
	t.Helper()
	_, err := c.Kubectl(manifests, append([]string{"apply", "--server-side", "--validate=strict", "--filename=-"}, flags...)...)
	must(t, err)
}

// ip runs commands of iproute2.
func ip(t testing.TB, commands ...string) {
	t.Helper()
	for _, command := range commands {
		testbed.Command(t, "ip", strings.Fields(command)...)
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

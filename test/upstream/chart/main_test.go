// Package chart_test tests the chart's workloads and the image that they run.
package chart_test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/controlplane"
)

const (
	installation = "berth-system"
	// image is what make image calls it.
	image = "localhost/berth:dev"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// must is for calls that only a broken test bed fails.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func lacking(text string, parts ...string) error {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return fmt.Errorf("%q is not in:\n%s", part, text)
		}
	}
	return nil
}

func inCheckout(path string) string { return filepath.Join(testbed.Checkout(), path) }

func asJSON[T any](value T) string { return string(must(json.Marshal(value))) }

// helm runs a command that takes a release and a chart, with the image and then those values.
func helm(t *testing.T, values string, args ...string) (string, error) {
	cmd := exec.Command(testbed.Built(t, "tools/helm"), append(args, "berth", inCheckout("charts/berth"), "--namespace="+installation, "--values=-")...)
	if !strings.Contains("\n"+values, "\nimage:") {
		values += "\nimage: " + image
	}
	cmd.Env, cmd.Stdin = []string{"HOME=" + t.TempDir()}, strings.NewReader(values)
	out, err := cmd.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("helm %v: %w\n%s", args, err, out)
	}
	return string(out), err
}

// cluster is an API server, with the namespaces default and berth-system.
type cluster struct {
	*kubernetes.Clientset
	plane      *controlplane.ControlPlane
	kubeconfig string
}

func startCluster(t *testing.T) *cluster {
	// No controller is there to lift the taint of a new node.
	plane := controlplane.Start(t, "--disable-admission-plugins=TaintNodesByCondition")
	admin := plane.Admin(t)
	c := &cluster{kubernetes.NewForConfigOrDie(admin), plane, controlplane.Kubeconfig(t, admin)}
	c.namespace(t, installation, "privileged")
	return c
}

// namespace makes one that enforces a level of Pod Security.
func (c *cluster) namespace(t *testing.T, name, level string) {
	object := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"pod-security.kubernetes.io/enforce": level}}}
	must(c.CoreV1().Namespaces().Create(t.Context(), object, metav1.CreateOptions{}))
}

// install installs or upgrades the chart, and returns what Helm printed.
func (c *cluster) install(t *testing.T, values string) string {
	t.Helper()
	out, err := helm(t, values, "upgrade", "--install", "--kubeconfig="+c.kubeconfig)
	check(t, err)
	return out
}

// apply hands manifests to kubectl.
func (c *cluster) apply(t *testing.T, manifests string) {
	t.Helper()
	cmd := exec.Command(testbed.Built(t, "tools/kubectl"), "apply", "--server-side", "--filename=-", "--kubeconfig="+c.kubeconfig)
	cmd.Env, cmd.Stdin = []string{"HOME=" + t.TempDir()}, strings.NewReader(manifests)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("kubectl apply: %v\n%s", err, out)
	}
}

func (c *cluster) agent(t *testing.T) corev1.PodSpec {
	return must(c.AppsV1().DaemonSets(installation).Get(t.Context(), "berth-agent", metav1.GetOptions{})).Spec.Template.Spec
}

func (c *cluster) deployments(t *testing.T) []appsv1.Deployment {
	return must(c.AppsV1().Deployments(installation).List(t.Context(), metav1.ListOptions{})).Items
}

func readExample(name string) string {
	return string(must(os.ReadFile(inCheckout("examples/" + name))))
}

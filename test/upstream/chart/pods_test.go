package chart_test

import (
	"net/url"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

// startNode starts berth's own kubelet, which has the image and knows no cluster.
func startNode(t *testing.T) *berthnode.Berth {
	return berthnode.New(t).Start("--image-archive", testbed.Built(t, "image.tar"))
}

// runDeployments runs a pod of each of the chart's Deployments on the node, and returns once they are ready.
func (c *cluster) runDeployments(t *testing.T, node *berthnode.Berth) {
	t.Helper()
	manifests, deployments := "", c.deployments(t)
	for _, deployment := range deployments {
		manifests += c.standalone(t, deployment)
	}
	t.Cleanup(func() {
		for _, deployment := range deployments {
			for _, container := range deployment.Spec.Template.Spec.Containers {
				if t.Failed() {
					t.Logf("%s: %+v", container.Name, node.Run("", "logs", deployment.Name, "--container", container.Name, "--tail=20"))
				}
			}
		}
	})
	node.Apply(manifests)
}

// standalone returns a Deployment's pod with what a cluster would have given it:
// the way to the API server, its account's token, and its ConfigMaps.
func (c *cluster) standalone(t *testing.T, deployment appsv1.Deployment) (manifests string) {
	ctx, spec := t.Context(), deployment.Spec.Template.Spec
	configMap := func(name string, data map[string]string) {
		manifests += "---\n" + asJSON(corev1.ConfigMap{TypeMeta: kind("ConfigMap"), ObjectMeta: metav1.ObjectMeta{Name: name}, Data: data}) + "\n"
	}
	for _, volume := range spec.Volumes {
		if source := volume.ConfigMap; source != nil {
			configMap(source.Name, must(c.CoreV1().ConfigMaps(installation).Get(ctx, source.Name, metav1.GetOptions{})).Data)
		}
	}
	token := must(c.CoreV1().ServiceAccounts(installation).CreateToken(ctx, spec.ServiceAccountName, &authenticationv1.TokenRequest{}, metav1.CreateOptions{}))
	server, account := c.plane.Bearer(""), corev1.LocalObjectReference{Name: deployment.Name + "-account"}
	configMap(account.Name, map[string]string{"token": token.Status.Token, "ca.crt": string(server.CAData), "namespace": installation})
	spec.Volumes = append(spec.Volumes, corev1.Volume{Name: "account", VolumeSource: corev1.VolumeSource{ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: account}}})
	spec.HostNetwork = true
	address := must(url.Parse(server.Host))
	for i := range spec.Containers {
		container := &spec.Containers[i]
		container.Env = append(container.Env, corev1.EnvVar{Name: "KUBERNETES_SERVICE_HOST", Value: address.Hostname()}, corev1.EnvVar{Name: "KUBERNETES_SERVICE_PORT", Value: address.Port()})
		container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: "account", MountPath: "/var/run/secrets/kubernetes.io/serviceaccount"})
	}
	return manifests + "---\n" + asJSON(corev1.Pod{TypeMeta: kind("Pod"), ObjectMeta: metav1.ObjectMeta{Name: deployment.Name}, Spec: spec}) + "\n"
}

func kind(name string) metav1.TypeMeta { return metav1.TypeMeta{APIVersion: "v1", Kind: name} }

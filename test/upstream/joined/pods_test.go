package joined_test

import (
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/test/upstream/joined"
)

func aPodGetsWhatAClusterGives(s *scene) {
	objects := func(word string) {
		s.apply(`{apiVersion: v1, kind: ConfigMap, metadata: {name: live}, data: {plain: ` + word + `}}
---
{apiVersion: v1, kind: Secret, metadata: {name: live}, stringData: {secret: ` + word + `}}`)
	}
	objects("old")
	s.apply(`{apiVersion: v1, kind: Service, metadata: {name: my-db}, spec: {clusterIP: 10.96.0.77, ports: [{name: sql, port: 5432}]}}`)
	s.pod("app", s.a, `readinessGates: [{conditionType: example.com/open}],
  containers: [{name: c, IMAGE, command: [sh, -c, 'IDLE'], volumeMounts: [{name: live, mountPath: /live}]}],
  volumes: [{name: live, projected: {sources: [{configMap: {name: live}}, {secret: {name: live}}, {serviceAccountToken: {path: token, audience: vault}}]}}]`)
	pod := s.await("app", func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodRunning })
	if podspec.Ready(pod) {
		s.Error("the pod is ready while its gate is closed")
	}
	s.kubectl("patch", "pod", "app", "--subresource=status", `--patch={"status": {"conditions": [{"type": "example.com/open", "status": "True"}]}}`)
	s.awaitReady("app")

	s.want(s.shell("app", "env; cat /etc/resolv.conf /var/run/secrets/kubernetes.io/serviceaccount/ca.crt"),
		"KUBERNETES_SERVICE_HOST=10.96.0.1", "MY_DB_SERVICE_PORT_SQL=5432", "MY_DB_PORT_5432_TCP=tcp://10.96.0.77:5432",
		"nameserver 10.96.0.10", "search "+s.name+".svc.cluster.local", "BEGIN CERTIFICATE")
	review := must(s.API.TokenReviews.Create(s.Context(), &authenticationv1.TokenReview{
		Spec: authenticationv1.TokenReviewSpec{Token: s.shell("app", "cat /live/token"), Audiences: []string{"vault"}},
	}))
	if user := review.Status.User; user.Username != "system:serviceaccount:"+s.name+":default" || user.Extra["authentication.kubernetes.io/pod-name"][0] != "app" {
		s.Errorf("the token is that of %+v", review.Status)
	}
	objects("new")
	s.awaitOutput([]string{"exec", "app", "--", "cat", "/live/plain", "/live/secret"}, "newnew")

	s.pod("ruled", s.b, `restartPolicy: Never, volumes: [{name: v, emptyDir: {}}], containers: [{name: c, IMAGE, volumeMounts: [{name: v, mountPath: /v}],
  restartPolicy: Never, restartPolicyRules: [{action: Restart, exitCodes: {operator: In, values: [42]}}], command: [sh, -c, 'mkdir /v/once && exit 42; exit 0']}]`)
	if pod := s.await("ruled", podspec.Ended); pod.Status.Phase != corev1.PodSucceeded || pod.Status.ContainerStatuses[0].RestartCount != 1 {
		s.Errorf("the pod with a restart rule ended as %+v", pod.Status)
	}
}

func aPullUsesThePodsSecret(s *scene) {
	var presented atomic.Bool
	registry := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if user, password, _ := r.BasicAuth(); user == "me" && password == "sesame" {
			presented.Store(true)
			http.NotFound(w, r)
			return
		}
		w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		w.WriteHeader(http.StatusUnauthorized)
	}))
	s.check(registry.Listener.Close())
	registry.Listener = must(net.Listen("tcp", joined.Gateway+":0"))
	registry.Start()
	defer registry.Close()
	host := registry.Listener.Addr().String()
	hosts := filepath.Join(s.a.Dir, "root", "containerd", "certs.d", host)
	s.check(os.MkdirAll(hosts, 0o700))
	s.write(filepath.Join(hosts, "hosts.toml"), `server = "`+registry.URL+`"`+"\n"+`[host."`+registry.URL+`"]`)

	s.kubectl("create", "secret", "docker-registry", "pull", "--docker-server="+host, "--docker-username=me", "--docker-password=sesame")
	s.pod("private", s.a, `imagePullSecrets: [{name: pull}], containers: [{name: c, image: '`+host+`/private:1'}]`)
	s.eventually(func() error {
		if !presented.Load() {
			return errors.New("the registry has not been given the password")
		}
		return nil
	})
}

func whatBerthLacksIsRejectedByName(s *scene) {
	s.pod("shared", s.a, `hostPID: true, containers: [{name: c, IMAGE}], volumes: [{name: v, gitRepo: {repository: nowhere}}]`)
	status := s.await("shared", podspec.Ended).Status
	s.want(string(status.Phase)+status.Reason+status.Message, "Failed", "UnsupportedField", "spec.hostPID", "spec.volumes[0].gitRepo")

	s.pod("plain", s.a, `containers: [{name: c, IMAGE, command: [sh, -c, 'IDLE']}]`)
	image := s.awaitReady("plain").Spec.Containers[0].Image
	s.kubectl("patch", "pod", "plain", "--subresource=ephemeralcontainers",
		`--patch={"spec": {"ephemeralContainers": [{"name": "e", "image": "`+image+`", "securityContext": {"capabilities": {"drop": ["NET_RAWW"]}}}]}}`)
	pod := s.await("plain", func(pod *corev1.Pod) bool {
		all := pod.Status.EphemeralContainerStatuses
		return len(all) == 1 && all[0].State.Waiting != nil && strings.Contains(all[0].State.Waiting.Message, "spec.ephemeralContainers[0].securityContext.capabilities.drop[0]")
	})
	if !podspec.Ready(pod) {
		s.Errorf("a refused ephemeral container left its pod as %+v", pod.Status)
	}
}

func aDeletedPodStopsGracefullyAndEnds(s *scene) {
	s.apply(`{apiVersion: v1, kind: Pod, metadata: {name: polite, finalizers: [example.com/witness]}, spec: {nodeName: node-b, terminationGracePeriodSeconds: 600,
  containers: [{name: c, IMAGE, lifecycle: {preStop: {exec: {command: [sh, -c, 'echo hook > /dev/termination-log']}}},
    readinessProbe: {exec: {command: [test, -e, /tmp/trapped]}, periodSeconds: 1},
    command: [sh, -c, 'trap "echo signal >> /dev/termination-log; exit 0" TERM; touch /tmp/trapped; sleep 1d & wait']}]}}`)
	s.check(s.API.Pods.Delete(s.Context(), s.awaitReady("polite")))
	pod := s.await("polite", func(pod *corev1.Pod) bool { return *pod.DeletionGracePeriodSeconds == 0 })
	s.kubectl("patch", "pod", "polite", "--type=merge", `--patch={"metadata": {"finalizers": null}}`)
	if end := pod.Status.ContainerStatuses[0].State.Terminated; pod.Status.Phase != corev1.PodFailed || end == nil || end.Message != "hook\nsignal\n" {
		s.Errorf("the pod ended as %+v", pod.Status)
	}
	s.awaitGone("polite")
}

package joined_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"

	"k8s.io/client-go/rest"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

func onlyThoseAllowedReachTheKubeletsAPI(s *scene) {
	s.pod("busy", s.b, `containers: [{name: c, IMAGE, command: [sh, -c, 'i=0; while [ $i -lt 50000 ]; do i=$((i+1)); done; echo counted; IDLE']}]`)
	s.awaitOutput([]string{"logs", "busy"}, "counted")
	s.apply(`{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: SCENE},
  rules: [{apiGroups: [""], resources: [nodes/stats, nodes/metrics, nodes/proxy], resourceNames: [node-b], verbs: [get]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: SCENE},
  roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: SCENE}, subjects: [{kind: ServiceAccount, namespace: SCENE, name: default}]}`)
	for request := range strings.FieldsSeq(s.kubectl("get", "csr", "--field-selector=spec.signerName=kubernetes.io/kubelet-serving", "--output=name")) {
		s.kubectl("certificate", "approve", request)
	}
	// Every caller verifies the node's certificate against the cluster's authority.
	get := func(caller *rest.Config, path string, want int) (body string) {
		s.Helper()
		client := must(rest.HTTPClientFor(caller))
		s.eventually(func() error {
			reply, err := client.Get("https://" + s.b.IP + ":10250" + path)
			if err != nil {
				return err
			}
			defer reply.Body.Close()
			if body = string(must(io.ReadAll(reply.Body))); reply.StatusCode != want {
				return fmt.Errorf("%s gives %s, want %d: %s", path, reply.Status, want, body)
			}
			return nil
		})
		return body
	}
	logs, exec := "/containerLogs/"+s.name+"/busy/c", "/exec/"+s.name+"/busy/c?command=true&output=1"
	reader := s.Plane.Bearer(s.kubectl("create", "token", "default"))
	for _, path := range []string{logs, exec, "/attach/" + s.name + "/busy/c", "/portForward/" + s.name + "/busy", "/pods", "/stats/summary", "/metrics/resource", "/healthz"} {
		get(s.Plane.Bearer(""), path, http.StatusUnauthorized)
		get(s.Plane.Bearer("not-a-token"), path, http.StatusUnauthorized)
		get(s.Plane.User(s, "stranger"), path, http.StatusForbidden)
	}
	s.want(get(reader, logs, http.StatusOK), "counted")
	s.want(get(reader, exec, http.StatusForbidden), "may not create nodes/proxy")
	s.want(get(reader, logs+"?tailLines=few", http.StatusBadRequest), "tailLines")
	s.want(get(reader, "/pods", http.StatusOK), `"name":"busy"`, `"phase":"Running"`)
	s.want(get(reader, "/metrics/resource", http.StatusOK), "node_cpu_usage_seconds_total ", "node_memory_working_set_bytes ",
		`container_cpu_usage_seconds_total{container="c",namespace="`+s.name+`",pod="busy"}`, "container_memory_working_set_bytes{", "container_start_time_seconds{")

	var summary statsapi.Summary
	s.check(json.Unmarshal([]byte(get(reader, "/stats/summary", http.StatusOK)), &summary))
	if len(summary.Pods) != 1 || len(summary.Pods[0].Containers) != 1 {
		s.Fatalf("the summary has the pods %+v", summary.Pods)
	}
	c, node := summary.Pods[0].Containers[0], summary.Node
	if cpu, memory := *c.CPU.UsageCoreNanoSeconds, *c.Memory.WorkingSetBytes; cpu == 0 || cpu >= *node.CPU.UsageCoreNanoSeconds || memory == 0 || memory >= *node.Memory.WorkingSetBytes {
		s.Errorf("the container's use is no part of the node's: %s", must(json.Marshal(summary)))
	}
}

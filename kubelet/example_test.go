package kubelet_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/kubelet"
)

// cluster stands for whatever holds a node's objects and takes its pods' statuses.
type cluster struct{ kubelet.Cluster }

func Example() {
	dir, err := os.MkdirTemp("", "kubelet")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)

	updates := make(chan kubelet.PodUpdate, 1)
	updates <- kubelet.PodUpdate{Op: kubelet.SET, Source: "example", Pods: []*corev1.Pod{{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "web", UID: "1"},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "web", Image: "localhost/web:1"}}},
	}}}

	// With a runtime at the endpoint, this runs the pod until the context ends.
	err = kubelet.Run(context.Background(), kubelet.Options{
		Nodename: "node-a", KubeletDir: dir, RuntimeEndpoint: filepath.Join(dir, "containerd.sock"),
		Cluster: cluster{}, Updates: updates,
	})
	fmt.Printf("%.28s\n", err)
	// Output: no container runtime answers
}

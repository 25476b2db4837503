package kube

import (
	"context"
	"io"
	"net/http"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/remotecommand"
)

// Exec runs a command in a container, and fails unless it exits with 0. It keeps only the command's standard error.
func (c *Client) Exec(ctx context.Context, pod *corev1.Pod, container string, argv []string, stderr io.Writer) error {
	options := &corev1.PodExecOptions{Container: container, Command: argv, Stdout: true, Stderr: true}
	request := c.Pods.In(pod.Namespace).request(http.MethodPost).Name(pod.Name).SubResource("exec").VersionedParams(options, runtime.NewParameterCodec(c.scheme))
	executor, err := remotecommand.NewSPDYExecutor(c.config, http.MethodPost, request.URL())
	if err != nil {
		return err
	}
	return executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdout: io.Discard, Stderr: stderr})
}

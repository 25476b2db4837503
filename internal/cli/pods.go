package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"

	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
)

func namespaceFlag(cmd *cobra.Command) *string {
	return cmd.Flags().StringP("namespace", "n", metav1.NamespaceDefault, "the `namespace`")
}

func (a *app) podsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "pods [NAME...]", Short: "List the running node's pods, and why any is held up",
		SuggestFor: []string{"get", "ps", "status"},
	}
	output := outputFlag(cmd)
	namespace := cmd.Flags().StringP("namespace", "n", "", "list only this `namespace`")
	cmd.ValidArgsFunction = a.completePods(namespace)
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		state, err := routes.State.Call(cmd.Context(), a.root, control.Nothing{})
		if err != nil {
			return err
		}
		pods := slices.DeleteFunc(append(state.Leaving, store.List[*corev1.Pod](state.Objects.Objects())...), func(pod *corev1.Pod) bool {
			return *namespace != "" && pod.Namespace != *namespace || len(names) > 0 && !slices.Contains(names, pod.Name)
		})
		for _, name := range names {
			if !slices.ContainsFunc(pods, func(pod *corev1.Pod) bool { return pod.Name == name }) {
				return fmt.Errorf("there is no pod %q", name)
			}
		}
		type c = column[*corev1.Pod]
		return list(a.stdout, *output, pods,
			c{title: "NAMESPACE", cell: func(p *corev1.Pod) string { return p.Namespace }},
			c{title: "NAME", cell: func(p *corev1.Pod) string { return p.Name }},
			c{title: "READY", cell: readyCount},
			c{title: "STATUS", cell: func(p *corev1.Pod) string { status, _ := describe(p); return status }},
			c{title: "RESTARTS", cell: restartCount},
			c{title: "AGE", cell: func(p *corev1.Pod) string { return duration.HumanDuration(time.Since(p.CreationTimestamp.Time)) }},
			c{title: "IP", cell: func(p *corev1.Pod) string { return p.Status.PodIP }, wide: true},
			c{title: "MESSAGE", cell: func(p *corev1.Pod) string { _, message := describe(p); return message }},
		)
	}
	return cmd
}

// podOf finds a pod that is stored, or else still stopping.
func podOf(state routes.NodeState, namespace, name string) (*corev1.Pod, error) {
	objects := store.NewObjects()
	for _, pod := range state.Leaving {
		objects.Put(pod)
	}
	objects.Put(state.Objects...)
	pod, ok := store.Get[*corev1.Pod](objects, namespace, strings.TrimPrefix(name, "pod/"))
	if !ok {
		return nil, fmt.Errorf("there is no pod %q in namespace %s; berth pods lists them", name, namespace)
	}
	return pod, nil
}

// readyCount counts sidecars too, as kubectl does.
func readyCount(pod *corev1.Pod) string {
	ready, containers := 0, podspec.LongRunning(pod)
	for _, s := range podspec.ContainerStatuses(pod) {
		if s.Ready && pod.DeletionTimestamp == nil && slices.ContainsFunc(containers, func(c corev1.Container) bool { return c.Name == s.Name }) {
			ready++
		}
	}
	return fmt.Sprintf("%d/%d", ready, len(containers))
}

func restartCount(pod *corev1.Pod) string {
	restarts := 0
	for _, s := range podspec.ContainerStatuses(pod) {
		restarts += int(s.RestartCount)
	}
	return strconv.Itoa(restarts)
}

// describe returns the most telling word for a pod's state, and what is behind it.
func describe(pod *corev1.Pod) (status, message string) {
	switch {
	case pod.DeletionTimestamp != nil && podspec.BlocksTeardown(pod.Status.Reason):
		return "Terminating", pod.Status.Message
	case pod.DeletionTimestamp != nil:
		return "Terminating", ""
	case pod.Status.Reason != "":
		return pod.Status.Reason, pod.Status.Message
	case pod.Status.Phase == corev1.PodSucceeded:
		return "Completed", ""
	}
	for _, s := range podspec.ContainerStatuses(pod) {
		if w := s.State.Waiting; w != nil && w.Message != "" {
			return w.Reason, w.Message
		}
		if t := s.State.Terminated; t != nil && t.ExitCode != 0 {
			return cmp.Or(t.Reason, "Error"), cmp.Or(t.Message, fmt.Sprintf("container %s exited with %d", s.Name, t.ExitCode))
		}
		if t := s.State.Terminated; t != nil && t.Reason == podspec.ReasonInterrupted {
			return t.Reason, fmt.Sprintf("container %s was stopped before it had finished", s.Name)
		}
	}
	return string(pod.Status.Phase), ""
}

func (a *app) completePods(namespace *string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, _ string) ([]string, cobra.ShellCompDirective) {
		return a.completeNames(cmd.Context(), manifest.Key{Kind: "Pod", Namespace: *namespace})
	}
}

// completeNames offers the names of the objects that have a key's kind and namespace.
func (a *app) completeNames(ctx context.Context, like ...manifest.Key) (names []string, _ cobra.ShellCompDirective) {
	state, _ := routes.State.Call(ctx, a.root, control.Nothing{}) // With no node there is nothing to offer.
	for _, key := range state.Objects.Keys() {
		if slices.ContainsFunc(like, func(l manifest.Key) bool {
			return l.Kind == key.Kind && cmp.Or(l.Namespace, key.Namespace) == key.Namespace
		}) {
			names = append(names, key.Name)
		}
	}
	slices.Sort(names)
	return names, cobra.ShellCompDirectiveNoFileComp
}

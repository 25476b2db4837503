package cli

import (
	"cmp"
	"context"
	"io"
	"math"

	"github.com/spf13/cobra"

	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/kubelet"
)

const defaultContainerAnnotation = "kubectl.kubernetes.io/default-container"

func (a *app) logsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "logs POD", Short: "Print a container's log", Args: cobra.ExactArgs(1)}
	find, flags := a.containerFlags(cmd), cmd.Flags()
	var options control.LogOptions
	flags.BoolVarP(&options.Follow, "follow", "f", false, "keep printing until the container exits")
	flags.BoolVarP(&options.Previous, "previous", "p", false, "print the log of the last run that exited")
	flags.BoolVar(&options.Timestamps, "timestamps", false, "start each line with its time")
	tail := flags.Int64("tail", -1, "print only this many `lines` from the end")
	since := flags.Duration("since", 0, "print only what is newer than this")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *tail >= 0 {
			options.TailLines = tail
		}
		if *since > 0 {
			options.SinceSeconds = new(int64(math.Ceil(since.Seconds())))
		}
		container, err := find(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		log, err := container.Log(cmd.Context(), options)
		if err != nil {
			return err
		}
		defer log.Close()
		if _, err := io.Copy(a.stdout, log); cmd.Context().Err() == nil {
			return err
		}
		return nil
	}
	return cmd
}

// containerFlags adds -n and -c, and returns the way to the container that they
// and a pod's name mean.
func (a *app) containerFlags(cmd *cobra.Command) func(ctx context.Context, pod string) (control.Container, error) {
	namespace := namespaceFlag(cmd)
	container := cmd.Flags().StringP("container", "c", "", "the container's `name` (default: the pod's first)")
	cmd.ValidArgsFunction = a.completePods(namespace)
	return func(ctx context.Context, name string) (control.Container, error) {
		state, err := routes.State.Call(ctx, a.root, control.Nothing{})
		if err != nil {
			return control.Container{}, err
		}
		pod, err := podOf(state, *namespace, name)
		if err != nil {
			return control.Container{}, err
		}
		return control.Container{
			Kubelet: kubeletdir.Dir(state.KubeletDir), Namespace: pod.Namespace, Pod: pod.Name,
			Name: cmp.Or(*container, pod.Annotations[defaultContainerAnnotation], pod.Spec.Containers[0].Name),
		}, nil
	}
}

const keepLogsName = "keep-logs"

// keepLogsCommand is what a node leaves behind it when it ends with pods running.
func (a *app) keepLogsCommand() *cobra.Command {
	return &cobra.Command{
		Use:    keepLogsName + " KUBELET_DIRECTORY CRI_SOCKET",
		Short:  "Rotate the logs of running containers while no node does",
		Hidden: true,
		Args:   cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			return kubelet.KeepLogs(cmd.Context(), args[0], args[1], a.daemonLog())
		},
	}
}

package cli

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"berth.io/berth/internal/host/containerd"
	"berth.io/berth/internal/node/doctor"
	"berth.io/berth/internal/node/supervisor"
	"berth.io/berth/internal/standalone/services"
)

// runtimeFlags adds the flags of every command that runs pods.
func runtimeFlags(cmd *cobra.Command, runtime *supervisor.Runtime) {
	flags := cmd.Flags()
	runtime.Network, runtime.LogKeeper = containerd.Bridge, []string{keepLogsName}
	choiceFlag(cmd, &runtime.Network, "network", "", "what pods are connected to; a node that joins a cluster uses the cluster's network unless this is given", containerd.Bridge, containerd.None)
	flags.TextVar(&runtime.Subnet, "subnet", netip.Prefix{}, "the bridge's IPv4 `CIDR` (default: a /24 of 10.213.0.0/16)")
	flags.StringArrayVar(&runtime.ImageArchives, "image-archive", nil, "load the images of this OCI or \"docker save\" `archive`; repeatable")
	runtime.Handlers = map[string]string{}
	flags.Var(handlerFlag(runtime.Handlers), "runtime-handler", "run the pods of a RuntimeClass with that handler by that OCI runtime, as `NAME=PATH`; repeatable")
	flags.StringVar(&runtime.Socket, "cri-socket", "", "use the container runtime at this `socket`, with its own images and network, and start no containerd")
	for _, own := range []string{"network", "subnet", "image-archive", "runtime-handler"} {
		cmd.MarkFlagsMutuallyExclusive("cri-socket", own)
	}
}

// handlerFlag collects the values of --runtime-handler.
type handlerFlag map[string]string

func (h handlerFlag) String() string { return "" }

func (h handlerFlag) Type() string { return "stringArray" }

func (h handlerFlag) Set(value string) error {
	name, path, _ := strings.Cut(value, "=")
	if path == "" {
		return errors.New("it takes NAME=PATH, such as runc=/usr/sbin/runc")
	}
	if h[name] != "" {
		return fmt.Errorf("the handler %s is given twice", name)
	}
	path, err := filepath.Abs(path)
	if err != nil {
		return err
	}
	h[name] = path
	return containerd.CheckHandler(name, path)
}

func checkRuntimeFlags(runtime supervisor.Runtime) error {
	if s := runtime.Subnet; s.IsValid() && (!s.Addr().Is4() || s.Bits() > 29 || s != s.Masked()) {
		return badInput("--subnet takes an IPv4 network of /29 or more addresses, such as 10.88.0.0/24, not %s", s)
	}
	if runtime.Subnet.Overlaps(services.Range()) {
		return badInput("--subnet overlaps %s, where Services have their addresses", services.Range())
	}
	for _, archive := range runtime.ImageArchives {
		if _, err := os.Stat(archive); err != nil {
			return badInput("--image-archive: %w", err)
		}
	}
	return nil
}

// requireRuntime says what the machine lacks for running pods in that way.
func (a *app) requireRuntime(runtime supervisor.Runtime) error {
	purposes := []doctor.Purpose{doctor.Pods}
	if runtime.Socket == "" {
		purposes = append(purposes, doctor.Containerd)
		if runtime.Network == containerd.Bridge {
			purposes = append(purposes, doctor.Bridge)
		}
	}
	return doctor.Require(doctor.Examine(a.root), purposes...)
}

// detachable returns a context that SIGUSR2 ends with supervisor.ErrDetach.
func detachable(ctx context.Context) (_ context.Context, release func()) {
	signalled, stop := signal.NotifyContext(context.Background(), syscall.SIGUSR2)
	ctx, cancel := context.WithCancelCause(ctx)
	forget := context.AfterFunc(signalled, func() { cancel(supervisor.ErrDetach) })
	return ctx, func() {
		forget()
		stop()
		cancel(nil)
	}
}

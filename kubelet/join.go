package kubelet

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/host/kubeletdir/takeover"
	"berth.io/berth/internal/kube"
	"berth.io/berth/kubelet/internal/cri"
	"berth.io/berth/kubelet/internal/identity"
	"berth.io/berth/kubelet/internal/member"
	"berth.io/berth/kubelet/internal/server"
)

// API says how a kubelet that has joined a cluster serves HTTPS.
type API struct {
	// Address defaults to ":10250".
	Address string
	// ClientCA is a file of the authorities that sign callers' certificates. The
	// default is those by which the kubeconfig trusts the API server.
	ClientCA string
	// RequestCertificate asks the cluster to sign the serving certificate, which
	// somebody must approve. Until then, and otherwise, it is self-signed.
	RequestCertificate bool
}

// Join gets the node its credentials and registers it. New does that too, so Join
// is for a program that needs the Node first, or calls the API server as the node.
// A node that has joined before does not wait for the server, and gets its Node as it last was.
// Both refuse a machine on which another kubelet has left pods running.
func Join(ctx context.Context, options Options) (*rest.Config, *corev1.Node, error) {
	hasRuntime := options.RuntimeEndpoint != "" // A caller that names none may be about to start its own.
	if err := options.complete(); err != nil {
		return nil, nil, err
	}
	if err := refuseTakeover(ctx, options, hasRuntime); err != nil {
		return nil, nil, err
	}
	id, registration, err := register(ctx, options)
	if err != nil {
		return nil, nil, err
	}
	return id.Config, registration.Node, nil
}

// refuseTakeover fails while pods of upstream's kubelet run, which the cluster would give to this one too.
func refuseTakeover(ctx context.Context, o Options, askRuntime bool) error {
	for _, dir := range []kubeletdir.Dir{kubeletdir.Dir(o.KubeletDir), kubeletdir.Stock} {
		// Another directory that this process may not read is not its to judge.
		if err := takeover.Check(ctx, dir); err != nil && !errors.Is(err, fs.ErrPermission) {
			return err
		}
	}
	if !askRuntime || !socket.Live(ctx, o.RuntimeEndpoint) {
		return nil // New fails for a runtime that does not answer.
	}
	runtime, err := cri.Dial(o.RuntimeEndpoint, o.KubeletDir)
	if err != nil {
		return err
	}
	defer runtime.Close()
	pods, err := runtime.ForeignPods(ctx)
	return cmp.Or(err, takeover.Refusal(pods, "in the runtime at "+o.RuntimeEndpoint))
}

func register(ctx context.Context, o Options) (*identity.Node, *member.Registration, error) {
	given, _, err := kube.Load(o.Kubeconfig, "")
	if err != nil {
		return nil, nil, err
	}
	id, err := identity.Open(ctx, given, o.Nodename, filepath.Join(o.KubeletDir, "pki"), o.Logger)
	if err != nil {
		return nil, nil, err
	}
	client, err := kube.New(id.Config)
	if err != nil {
		return nil, nil, err
	}
	registration, err := member.Register(ctx, member.Config{
		Client: client, Name: o.Nodename, Labels: o.NodeLabels, Taints: o.Taints, Dir: filepath.Join(o.KubeletDir, "cluster"), Log: o.Logger,
	})
	return id, registration, err
}

// membership is the part of a kubelet that has joined a cluster.
type membership struct {
	*member.Member
	identity *identity.Node
	serving  *identity.Serving
	callers  *x509.CertPool
	listener net.Listener
	address  string
}

// join keeps the Node's last address if the machine is unrouted, as it is early in a boot.
func join(ctx context.Context, o Options, unrouted bool) (*membership, error) {
	if err := refuseTakeover(ctx, o, true); err != nil {
		return nil, err
	}
	id, registration, err := register(ctx, o)
	if err != nil {
		return nil, err
	}
	for _, last := range registration.Node.Status.Addresses {
		if unrouted && last.Type == corev1.NodeInternalIP {
			o.NodeIP = last.Address
		}
	}
	m, authorities := &membership{identity: id, callers: x509.NewCertPool(), address: o.NodeIP}, id.Authority()
	if o.API.ClientCA != "" {
		if authorities, err = os.ReadFile(o.API.ClientCA); err != nil {
			return nil, err
		}
	}
	if !m.callers.AppendCertsFromPEM(authorities) && o.API.ClientCA != "" {
		return nil, fmt.Errorf("%s holds no certificate", o.API.ClientCA)
	}
	if m.serving, err = id.Serving(net.ParseIP(o.NodeIP)); err != nil {
		return nil, err
	}
	if m.listener, err = new(net.ListenConfig).Listen(ctx, "tcp", cmp.Or(o.API.Address, ":10250")); err != nil {
		return nil, fmt.Errorf("serve the kubelet's API: %w", err)
	}
	m.Member = member.New(registration)
	return m, nil
}

// joined is a running kubelet as its Member sees it.
type joined struct {
	*Kubelet
	// updates carries the node's pods to the SyncLoop, until that has ended.
	updates chan PodUpdate
	ended   <-chan struct{}
}

// run serves api to the cluster and follows it, until ctx ends.
func (j joined) run(ctx context.Context, api http.Handler) error {
	m := j.membership
	defer m.Close()
	ctx, cancel := context.WithCancel(ctx)
	var tasks sync.WaitGroup
	defer tasks.Wait()
	defer cancel()
	tasks.Go(func() { m.identity.Rotate(ctx) })
	if j.options.API.RequestCertificate {
		tasks.Go(func() { m.serving.Rotate(ctx) })
	}
	ready := make(chan struct{})
	static := &staticPods{member: m.Member, given: sync.OnceFunc(func() { close(ready) })}
	if j.options.Updates == nil {
		static.given()
	} else {
		tasks.Go(func() { j.SyncLoop(ctx, j.options.Updates, static) })
	}
	tasks.Go(func() { m.Run(ctx, j, ready) })
	// The Guard verifies a certificate at each request, since it may expire between them.
	settings := &tls.Config{GetCertificate: m.serving.Certificate, ClientAuth: tls.RequestClientCert, MinVersion: tls.VersionTLS12}
	return socket.Serve(ctx, tls.NewListener(m.listener, settings), server.NewGuard(m.Client, m.Name, m.callers, api))
}

func (j joined) SetPods(pods []*corev1.Pod) {
	j.removeUnwanted() // First, so that a new pod waits for the one that it replaces.
	select {
	case j.updates <- PodUpdate{Op: SET, Source: "cluster", Pods: pods}:
	case <-j.ended:
	}
}

// untilStoppable returns a context that ends after ctx. A node that is to stop
// its pods first waits to be given them, or it would leave them running.
func (k *Kubelet) untilStoppable(ctx context.Context) (context.Context, context.CancelFunc) {
	if k.membership == nil || k.options.StopPodsOnExit == nil {
		return context.WithCancel(ctx)
	}
	return async.Outlast(ctx, func(longer context.Context) {
		if k.options.StopPodsOnExit() {
			select {
			case <-k.started:
			case <-longer.Done():
			case <-time.After(stopMargin):
			}
		}
	})
}

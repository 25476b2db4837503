package rig

import (
	"context"
	"fmt"
	"net/http"
	"path"
	"path/filepath"
	"sync"
	"time"

	"berth.io/berth/internal/cluster/controller"
	"berth.io/berth/internal/kube"
	"berth.io/berth/test/upstream/controlplane"
)

// Provisioning is berth's controller, in this process, with Kubernetes' provisioner.
type Provisioning struct {
	rig            *Rig
	client         *kube.Client
	qps            int
	port           string
	stopController func()
	provisioner    *controlplane.Process
}

// StartProvisioning starts those two, and the volume controllers of
// kube-controller-manager. Kubernetes' programs may each make that many calls a second.
func (r *Rig) StartProvisioning(qps int) *Provisioning {
	p := &Provisioning{rig: r, client: r.Berth, qps: qps}
	p.launch("tools/kube-controller-manager", "--leader-elect=false", "--secure-port=0",
		// Each pass writes an event for every claim that waits, which at the default of 15s swamps a small machine.
		"--pvclaimbinder-sync-period=1m",
		"--controllers=persistentvolume-binder-controller,persistentvolumeclaim-protection-controller,persistentvolume-protection-controller,ephemeral-volume-controller")
	p.Start()
	return p
}

func (p *Provisioning) launch(name string, flags ...string) *controlplane.Process {
	return controlplane.Launch(p.rig.t, name, append(flags,
		"--kubeconfig="+p.rig.kubeconfig, fmt.Sprint("--kube-api-qps=", p.qps), fmt.Sprint("--kube-api-burst=", 2*p.qps))...)
}

// Stop ends the provisioner as a crash would, and then the controller.
func (p *Provisioning) Stop() {
	p.provisioner.Kill()
	p.stopController()
}

// Start undoes Stop.
func (p *Provisioning) Start() {
	r := p.rig
	config := controller.Config{Client: p.client, Namespace: Namespace, Socket: filepath.Join(r.shortDir(), "csi.sock"), Capacity: r.capacity, Log: quiet()}
	p.stopController = r.Background(func(ctx context.Context) error { return controller.Run(ctx, config) })
	p.port = controlplane.FreePorts(r.t, 1)[0]
	p.provisioner = p.launch("tools/csi-provisioner", "--csi-address="+config.Socket, "--http-endpoint=127.0.0.1:"+p.port,
		"--extra-create-metadata", "--strict-topology", "--immediate-topology=false", "--timeout=5m")
	r.awaitServing("http://127.0.0.1:" + p.port + "/metrics")
}

// StopAtNextVolume has the controller told to stop just as it next makes a Volume. Stop must follow.
func (p *Provisioning) StopAtNextVolume() {
	p.Stop()
	config := p.rig.plane.Admin(p.rig.t)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return beforeVolume{next, sync.OnceFunc(func() {
			go p.stopController()
			time.Sleep(time.Second) // Its watches end.
		})}
	})
	var err error
	p.client, err = kube.New(config)
	p.rig.Must(err)
	p.Start()
}

type beforeVolume struct {
	next http.RoundTripper
	do   func()
}

func (b beforeVolume) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.Method == http.MethodPost && path.Base(request.URL.Path) == "volumes" {
		b.do()
	}
	return b.next.RoundTrip(request)
}

// Failures returns how many CreateVolume calls have failed since Start.
func (p *Provisioning) Failures() int {
	const calls, create = "csi_sidecar_operations_seconds_count", `method_name="/csi.v1.Controller/CreateVolume"`
	metrics := p.rig.scrape("http://127.0.0.1:" + p.port)
	return int(metrics.Sum(calls, create) - metrics.Sum(calls, create, `grpc_status_code="OK"`))
}

//go:build vm

package addons_test

import (
	"bytes"
	"fmt"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"k8s.io/kubernetes/cmd/kubeadm/app/componentconfigs"
	"k8s.io/kubernetes/cmd/kubeadm/app/phases/addons/dns"
	"k8s.io/kubernetes/cmd/kubeadm/app/phases/addons/proxy"
	"k8s.io/kubernetes/cmd/kubeadm/app/util/config"

	"berth.io/berth/internal/host/imagearchive"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/guest"
	"berth.io/berth/test/upstream/joined"
)

// clusterDNS is the address that kubeadm gives CoreDNS's Service.
const clusterDNS = "10.96.0.10"

// images are made from the layers that scripts/addon-layers writes. Each runs what the project's own image does, as the same user.
var images = map[string]imagearchive.Image{
	"kube-proxy":         {},
	"flannel":            {},
	"flannel-cni-plugin": {},
	"coredns":            {Entrypoint: []string{"/coredns"}, User: "65532:65532"},
	"node-exporter":      {Entrypoint: []string{"/bin/node_exporter"}},
}

// cluster is a control plane outside the guest, which is slow.
type cluster struct {
	*joined.Cluster
	// endpoint is where the guest reaches the API server.
	endpoint string
}

// startCluster returns a cluster that has the add-ons, and no node to run them.
func startCluster(t *testing.T) cluster {
	c := cluster{Cluster: joined.Start(t, "--controllers=daemonset-controller,deployment-controller,replicaset-controller,endpointslice-controller")}
	// berth's controller runs outside the guest too.
	must(c.Kubectl("", "delete", "deployments", "--all", "--namespace="+joined.Namespace, "--cascade=foreground"))
	c.StartController()

	port := must(url.Parse(c.Plane.Bearer("").Host)).Port()
	c.endpoint = guest.Host + ":" + port
	c.Apply(t, fmt.Sprintf(`{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: kubernetes, labels: {kubernetes.io/service-name: kubernetes}},
  addressType: IPv4, endpoints: [{addresses: [%s]}], ports: [{name: https, port: %s}]}`, guest.Host, port))

	c.installKubeadmAddOns(t)
	flannel := string(must(os.ReadFile(testbed.Built(t, "addons/kube-flannel.yml"))))
	c.Apply(t, regexp.MustCompile(`ghcr.io/flannel-io/([\w-]+):\S+`).ReplaceAllString(flannel, "localhost/$1:test"))
	c.Apply(t, testdata("node-exporter.yaml"))
	return c
}

// installKubeadmAddOns has kubeadm's own code install kube-proxy and CoreDNS.
func (c cluster) installKubeadmAddOns(t *testing.T) {
	defaults := must(config.DefaultedStaticInitConfiguration())
	settings := &defaults.ClusterConfiguration
	settings.ControlPlaneEndpoint = c.endpoint
	settings.Networking.PodSubnet, settings.Networking.ServiceSubnet = "10.244.0.0/16", "10.96.0.0/24"
	// The version is only kube-proxy's tag.
	settings.ImageRepository, settings.KubernetesVersion, settings.DNS.ImageTag = "localhost", "test", "test"
	local := &defaults.LocalAPIEndpoint
	componentconfigs.Default(settings, local, &defaults.NodeRegistration)
	check(t, proxy.EnsureProxyAddon(settings, local, c.Admin, "", io.Discard, false))
	check(t, dns.EnsureDNSAddon(settings, c.Admin, "", io.Discard, false))
}

// writeImages returns the paths of the add-ons' archives.
func writeImages(t *testing.T) (archives []string) {
	dir := t.TempDir()
	for name, image := range images {
		image.Name, image.Env = "localhost/"+name+":test", []string{"PATH=/usr/sbin:/bin"}
		layer, path := must(os.ReadFile(testbed.Built(t, "addons/layers/"+name+".tar"))), filepath.Join(dir, name+".tar")
		var archive bytes.Buffer
		check(t, imagearchive.Write(&archive, image, bytes.NewReader(layer), int64(len(layer))))
		check(t, os.WriteFile(path, archive.Bytes(), 0o600))
		archives = append(archives, path)
	}
	return archives
}

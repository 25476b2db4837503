// Package controlplane runs a real etcd and kube-apiserver for a test, on the
// loopback interface of the test bed. It starts no controller, scheduler or
// kubelet. A package that uses it calls testbed.Main.
package controlplane

import (
	"fmt"
	"net"
	"path/filepath"
	"strconv"
	"testing"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"berth.io/berth/internal/testbed"
)

// KubeletClient is the user as whom the API server calls kubelets.
const KubeletClient = "kube-apiserver-kubelet-client"

// ControlPlane is an API server with Node and RBAC authorization, which signs
// service account tokens and admits privileged pods.
type ControlPlane struct {
	// Server is kube-apiserver.
	Server *Process

	url       string
	authority authority
}

// Start returns once the server is ready and has its default namespace. Both
// programs end with the test. Flags are added to kube-apiserver's.
//
// No controller makes a namespace's default ServiceAccount, so a test that
// creates pods makes it, or passes --disable-admission-plugins=ServiceAccount.
func Start(t testing.TB, flags ...string) *ControlPlane {
	t.Helper()
	dir, ports := t.TempDir(), FreePorts(t, 3)
	plane := &ControlPlane{url: "https://127.0.0.1:" + ports[2], authority: newAuthority(t)}
	client, peer := "http://127.0.0.1:"+ports[0], "http://127.0.0.1:"+ports[1]
	etcd := Launch(t, "tools/etcd",
		"--data-dir="+filepath.Join(dir, "etcd"), "--unsafe-no-fsync", "--log-level=warn",
		"--listen-client-urls="+client, "--advertise-client-urls="+client,
		"--listen-peer-urls="+peer, "--initial-advertise-peer-urls="+peer, "--initial-cluster=default="+peer)

	serving, signingKey := plane.authority.server(t), write(t, dir, "signing.key", encodeKey(t, newKey(t)))
	toKubelets := plane.authority.client(t, KubeletClient, nil)
	plane.Server = Launch(t, "tools/kube-apiserver", append([]string{
		"--etcd-servers=" + client,
		"--bind-address=127.0.0.1", "--secure-port=" + ports[2],
		// The test bed has no other address, and Endpoints may not hold this one.
		"--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none",
		"--service-cluster-ip-range=10.96.0.0/24",
		"--tls-cert-file=" + write(t, dir, "server.crt", serving.certificate),
		"--tls-private-key-file=" + write(t, dir, "server.key", serving.key),
		"--client-ca-file=" + write(t, dir, "ca.crt", plane.authority.pem),
		"--kubelet-client-certificate=" + write(t, dir, "client.crt", toKubelets.certificate),
		"--kubelet-client-key=" + write(t, dir, "client.key", toKubelets.key),
		"--authorization-mode=Node,RBAC", "--allow-privileged",
		"--service-account-issuer=" + plane.url,
		"--service-account-key-file=" + signingKey, "--service-account-signing-key-file=" + signingKey,
	}, flags...)...)

	admin := kubernetes.NewForConfigOrDie(plane.Admin(t)).CoreV1().RESTClient()
	testbed.Eventually(t, func() error {
		etcd.mustBeRunning(t)
		plane.Server.mustBeRunning(t)
		for _, path := range []string{"/readyz", "/api/v1/namespaces/default"} {
			if err := admin.Get().AbsPath(path).MaxRetries(0).Do(t.Context()).Error(); err != nil {
				return fmt.Errorf("%s: %w", path, err)
			}
		}
		return nil
	})
	return plane
}

// AuthorityFiles writes the certificate and key of the cluster's authority, and returns their paths.
func (c *ControlPlane) AuthorityFiles(t testing.TB) (certificate, key string) {
	t.Helper()
	dir := t.TempDir()
	return write(t, dir, "ca.crt", c.authority.pem), write(t, dir, "ca.key", encodeKey(t, c.authority.key))
}

// Admin is a client that may do anything.
func (c *ControlPlane) Admin(t testing.TB) *rest.Config {
	t.Helper()
	return c.User(t, "admin", "system:masters")
}

// User is a client with only the rights that are bound to that name and those
// groups. A kubelet is system:node:NAME in system:nodes.
func (c *ControlPlane) User(t testing.TB, name string, groups ...string) *rest.Config {
	t.Helper()
	identity := c.authority.client(t, name, groups)
	config := c.Bearer("")
	config.CertData, config.KeyData = identity.certificate, identity.key
	return config
}

// Bearer is a client that presents a token, such as a ServiceAccount's.
func (c *ControlPlane) Bearer(token string) *rest.Config {
	return &rest.Config{Host: c.url, BearerToken: token, QPS: -1, TLSClientConfig: rest.TLSClientConfig{CAData: c.authority.pem}}
}

// Kubeconfig writes config to a file for another program, and returns its path.
func Kubeconfig(t testing.TB, config *rest.Config) string {
	t.Helper()
	data, err := clientcmd.Write(clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{"test": {Server: config.Host, TLSServerName: config.ServerName, CertificateAuthorityData: config.CAData}},
		AuthInfos: map[string]*clientcmdapi.AuthInfo{
			"test": {ClientCertificateData: config.CertData, ClientKeyData: config.KeyData, Token: config.BearerToken},
		},
		Contexts:       map[string]*clientcmdapi.Context{"test": {Cluster: "test", AuthInfo: "test"}},
		CurrentContext: "test",
	})
	must(t, err)
	return write(t, t.TempDir(), "kubeconfig", data)
}

// FreePorts returns that many different ports that nothing listens on.
func FreePorts(t testing.TB, count int) (ports []string) {
	t.Helper()
	for range count {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		must(t, err)
		defer listener.Close()
		ports = append(ports, strconv.Itoa(listener.Addr().(*net.TCPAddr).Port))
	}
	return ports
}

package node_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	grpcstatus "google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/podconfig"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/kubelet"
)

func livePods(b *berthnode.Berth) (names string) {
	for _, name := range []string{"a", "b", "c", "local"} {
		for _, pod := range berthnode.Items[corev1.Pod](b, "pods") {
			if pod.Name == name && pod.DeletionTimestamp == nil {
				names += name + " "
			}
		}
	}
	return strings.TrimSpace(names)
}

func TestSendPod(t *testing.T) {
	b := berthnode.New(t).Start()
	path := filepath.Join(b.Root, "sendpod.sock")
	conn, err := socket.GRPC(path)
	check(t, err)
	defer conn.Close()
	send := func(source string, op kubelet.PodOperation, yaml string, want codes.Code, pods string) {
		t.Helper()
		info := &podconfig.PodInfo{Source: source, Operation: int32(op), Yaml: []byte(yaml)}
		if _, err := podconfig.NewPodConfigurationClient(conn).SendPod(t.Context(), info, grpc.WaitForReady(true)); grpcstatus.Code(err) != want {
			t.Errorf("got %v, want %v", err, want)
		}
		equal(t, "the pods", livePods(b), pods)
	}
	plain := func(name string) string { return pod(name, only(idle), "terminationGracePeriodSeconds: 1") }
	b.MustWith(plain("local"), "apply", "-f", "-")
	send("x", kubelet.SET, claim("data", "16Mi")+usingClaim("a", "data", idle)+plain("b"), codes.OK, "a b local")
	send("y", kubelet.ADD, "kubepod: "+strings.TrimPrefix(plain("c"), "---\n"), codes.OK, "a b c local")
	b.Kill()
	b.Start().AwaitPod("a", podspec.Ready)

	for _, op := range []kubelet.PodOperation{kubelet.SET, kubelet.UPDATE, kubelet.DELETE, kubelet.REMOVE} {
		send("y", op, plain("b"), codes.PermissionDenied, "a b c local")
		send("y", op, plain("local"), codes.PermissionDenied, "a b c local")
	}
	for _, bad := range []string{"kind: [", pod("a", "hostUsers: false", only(idle)), usingClaim("a", "absent", idle), strings.Repeat("#", 5<<20)} {
		send("x", kubelet.SET, bad, codes.InvalidArgument, "a b c local")
	}
	send("x", 9, "", codes.InvalidArgument, "a b c local")
	garbage := new(emptypb.Empty)
	garbage.ProtoReflect().SetUnknown([]byte{0x0a, 0x7f})
	equal(t, "the answer to garbage", grpcstatus.Code(conn.Invoke(t.Context(), "/kubelet.PodConfiguration/SendPod", garbage, new(podconfig.Empty))), codes.InvalidArgument)

	send("x", kubelet.UPDATE, pod("b", only("echo changed; "+idle)), codes.OK, "a b c local")
	eventuallyPrints(t, b, []string{"logs", "b"}, "changed")
	send("x", kubelet.RECONCILE, "metadata: {name: a}", codes.OK, "a b c local")
	send("x", kubelet.DELETE, "metadata: {name: b}", codes.OK, "a c local")
	send("x", kubelet.RESTORE, plain("b"), codes.OK, "a b c local")
	send("x", kubelet.REMOVE, claim("data", "16Mi")+plain("b"), codes.OK, "a c local")
	check(t, conn.Invoke(t.Context(), "/their.own.PodConfiguration/SendPod", &podconfig.PodInfo{Source: "x"}, new(podconfig.Empty)))
	equal(t, "the pods after an empty SET", livePods(b), "c local")
	equal(t, "the claim's volume exists", hasVolume(b, "data"), true)
	info, err := os.Stat(path)
	check(t, err)
	equal(t, "others' rights to the socket", info.Mode().Perm()&0o077, 0)
}

// identity returns a self-signed certificate for the loopback, and a file that holds it with its key.
func identity(t *testing.T) (tls.Certificate, string) {
	public, private, err := ed25519.GenerateKey(nil)
	check(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	check(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	check(t, err)
	both := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
	pair, err := tls.X509KeyPair(both, both)
	check(t, err)
	return pair, write(t, filepath.Join(t.TempDir(), "identity.pem"), string(both))
}

func TestSendPodOnTCPWantsAKnownClient(t *testing.T) {
	server, serverFile := identity(t)
	client, clientFile := identity(t)
	stranger, _ := identity(t)
	roots := x509.NewCertPool()
	roots.AddCert(server.Leaf)
	send := func(transport credentials.TransportCredentials) error {
		conn, err := grpc.NewClient("passthrough:127.0.0.1:20150", grpc.WithTransportCredentials(transport))
		check(t, err)
		defer conn.Close()
		_, err = podconfig.NewPodConfigurationClient(conn).SendPod(t.Context(), new(podconfig.PodInfo))
		return err
	}
	as := func(certificates ...tls.Certificate) credentials.TransportCredentials {
		return credentials.NewTLS(&tls.Config{RootCAs: roots, Certificates: certificates})
	}

	b := berthnode.New(t)
	fails(t, b.Run("", "node", "--sendpod-listen", "127.0.0.1"), 2, "runs code as root")
	b.Start("--sendpod-listen", "127.0.0.1", "--sendpod-cert", serverFile, "--sendpod-key", serverFile, "--sendpod-client-ca", clientFile)
	testbed.Eventually(t, func() error { return send(as(client)) })
	for who, transport := range map[string]credentials.TransportCredentials{"no TLS": insecure.NewCredentials(), "no certificate": as(), "a stranger": as(stranger)} {
		equal(t, "the answer to "+who, grpcstatus.Code(send(transport)), codes.Unavailable)
	}
	b.Stop()
	b.Start("--sendpod-listen", "127.0.0.1", "--sendpod-insecure")
	testbed.Eventually(t, func() error { return send(insecure.NewCredentials()) })
}

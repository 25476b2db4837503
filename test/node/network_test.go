package node_test

import (
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"golang.org/x/net/dns/dnsmessage"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

// serveDNS answers for one name at an address of the test bed, until stop is called.
func serveDNS(t *testing.T, at, name string, address [4]byte) (stop func()) {
	conn, err := net.ListenPacket("udp", at+":53")
	check(t, err)
	var serving sync.WaitGroup
	serving.Go(func() {
		for packet := make([]byte, 512); ; {
			n, from, err := conn.ReadFrom(packet)
			var m dnsmessage.Message
			if err != nil || m.Unpack(packet[:n]) != nil {
				return
			}
			if m.Response = true; m.Questions[0].Name.String() == name {
				header := dnsmessage.ResourceHeader{Name: m.Questions[0].Name, Class: dnsmessage.ClassINET}
				m.Answers = []dnsmessage.Resource{{Header: header, Body: &dnsmessage.AResource{A: address}}}
			}
			reply, _ := m.Pack()
			_, _ = conn.WriteTo(reply, from)
		}
	})
	return func() {
		conn.Close()
		serving.Wait()
	}
}

func TestPodsOnTheBridge(t *testing.T) {
	b := berthnode.New(t).Start("--network", "bridge")
	server := func(name string) string {
		return pod(name, only("hostname > /tmp/index.html; httpd -p 80 -h /tmp; "+idle,
			"ports: [{containerPort: 80, hostPort: 8080}], readinessProbe: {httpGet: {port: 80}, periodSeconds: 1}"))
	}
	hostPortAnswers := func(want string) {
		testbed.Eventually(t, func() error {
			response, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Get("http://127.0.0.1:8080")
			if err != nil {
				return err
			}
			defer response.Body.Close()
			body, _ := io.ReadAll(response.Body)
			return lacking(string(body), want)
		})
	}
	b.Apply(server("first"))
	hostPortAnswers("first")
	ip := b.AwaitPod("first", podspec.Ready).Status.PodIP

	gateway := ip[:strings.LastIndex(ip, ".")] + ".1"
	defer serveDNS(t, gateway, "db.lab.test.", [4]byte{192, 0, 2, 9})()
	b.Apply(pod("client", "dnsPolicy: None, dnsConfig: {nameservers: ["+gateway+"], searches: [lab.test]}", only(idle)))
	equal(t, "the reply", b.Shell("client", "wget -Y off -qO- http://"+ip), "first")
	eventuallyPrints(t, b, []string{"exec", "client", "--", "nslookup", "-type=a", "db"}, "192.0.2.9")

	b.MustWith(server("second"), "apply", "-f", "-")
	contains(t, b.AwaitPod("second", waitingFor("WaitingForPod")).Status.Message, "default/first has host port 8080")
	b.Must("delete", "pod", "first")
	hostPortAnswers("second")

	b.Apply(pod("host", "hostNetwork: true", only(idle)))
	contains(t, b.Shell("host", "ls /sys/class/net; cat /proc/net/dev"), "berth")
	b.Stop()
	equal(t, "berth's rules", lacking(testbed.Command(t, "iptables", "-t", "nat", "-S"), "8080") == nil, false)
}

func TestImagesArePulledWithThePodsSecret(t *testing.T) {
	const user, password = "puller", "s3cret"
	images := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if u, p, _ := r.BasicAuth(); u == user && p == password {
			images.ServeHTTP(w, r)
			return
		}
		w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		w.WriteHeader(http.StatusUnauthorized)
	}))
	defer server.Close()
	host := server.Listener.Addr().String()
	image, err := tarball.ImageFromPath(testbed.Built(t, "example.tar"), nil)
	check(t, err)
	reference, err := name.ParseReference(host + "/team/app:1")
	check(t, err)
	check(t, remote.Write(reference, image, remote.WithAuth(&authn.Basic{Username: user, Password: password})))

	b := berthnode.New(t)
	containers := fmt.Sprintf("containers: [{name: c, image: %q, command: [echo, pulled]}]", reference)
	fails(t, b.Run(pod("p", once, containers), "run", "--network", "none", "-"), 1, "pull image", reference.String())
	secret := fmt.Sprintf(`{apiVersion: v1, kind: Secret, metadata: {name: s}, type: kubernetes.io/dockerconfigjson,
stringData: {.dockerconfigjson: '{"auths": {"%s": {"auth": "%s"}}}'}}`+"\n", host, base64.StdEncoding.EncodeToString([]byte(user+":"+password)))
	result := b.Run(secret+pod("p", once, "imagePullSecrets: [{name: s}]", containers), "run", "--network", "none", "-")
	fails(t, result, 0, "pulling image")
	equal(t, "the output", result.Stdout, "pulled\n")
}

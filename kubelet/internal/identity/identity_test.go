package identity_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/rest"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet/internal/identity"
)

const bootstrapToken = "abcdef.0123456789abcdef"

// cluster signs every request at once, and answers a GET with who is calling.
type cluster struct {
	*httptest.Server
	t   *testing.T
	dir string
	// denials is how many requests are still to be denied. The next certificate is issued age hours into its ten.
	denials, age, signed atomic.Int32
}

func newCluster(t *testing.T) *cluster {
	c := &cluster{t: t, dir: filepath.Join(t.TempDir(), "pki")}
	c.Server = httptest.NewUnstartedServer(c)
	c.TLS = &tls.Config{ClientAuth: tls.RequestClientCert}
	c.StartTLS()
	t.Cleanup(c.Close)
	return c
}

func (c *cluster) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Method == http.MethodGet {
		_, _ = io.WriteString(w, r.Header.Get("Authorization"))
		for _, peer := range r.TLS.PeerCertificates {
			fmt.Fprint(w, peer.Subject)
		}
		return
	}
	body, _ := io.ReadAll(r.Body)
	csr, scheme := new(certificatesv1.CertificateSigningRequest), runtime.NewScheme()
	_, _, err := protobuf.NewSerializer(scheme, scheme).Decode(body, nil, csr)
	if c.denials.Add(-1) >= 0 {
		csr.Status.Conditions = []certificatesv1.CertificateSigningRequestCondition{{Type: certificatesv1.CertificateDenied}}
	} else if err == nil {
		csr.Status.Certificate, err = c.sign(csr.Spec.Request)
	}
	testbed.WantError(c.t, err, "")
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(csr)
}

func (c *cluster) sign(text []byte) ([]byte, error) {
	block, _ := pem.Decode(text)
	request, err := x509.ParseCertificateRequest(block.Bytes)
	if err != nil {
		return nil, err
	}
	start := time.Now().Add(-time.Duration(c.age.Swap(0)) * time.Hour)
	template := &x509.Certificate{Subject: request.Subject, IPAddresses: request.IPAddresses, NotBefore: start, NotAfter: start.Add(10 * time.Hour)}
	template.Subject.SerialNumber = fmt.Sprint(c.signed.Add(1))
	der, err := x509.CreateCertificate(rand.Reader, template, template, request.PublicKey, ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)))
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), err
}

func (c *cluster) open(name, token string) *identity.Node {
	config := &rest.Config{Host: c.URL, BearerToken: token}
	config.CAData = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.Certificate().Raw})
	n, err := identity.Open(c.t.Context(), config, name, c.dir, slog.New(slog.DiscardHandler))
	testbed.Check(c.t, err)
	return n
}

// knows fails unless the cluster takes the node for that caller.
func (c *cluster) knows(n *identity.Node, want string) error {
	client, err := rest.HTTPClientFor(n.Config)
	if err != nil {
		return err
	}
	reply, err := client.Get(c.URL)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	if got, err := io.ReadAll(reply.Body); string(got) != want {
		return errors.Join(err, fmt.Errorf("the cluster sees %q, want %q", got, want))
	}
	return nil
}

func node(name string, serial int) string {
	return fmt.Sprintf("SERIALNUMBER=%d,CN=system:node:%s,O=system:nodes", serial, name)
}

func TestABootstrapTokenIsExchangedOnceForACertificateOfTheNodesName(t *testing.T) {
	c := newCluster(t)
	c.denials.Store(1)
	testbed.Check(t, c.knows(c.open("a", bootstrapToken), node("a", 1)))
	info, err := os.Stat(filepath.Join(c.dir, "kubelet-client-current.pem"))
	testbed.Check(t, err)
	testbed.WantEqual(t, "the key's mode", info.Mode(), 0o600)
	testbed.Check(t, c.knows(c.open("a", bootstrapToken), node("a", 1)))
	testbed.Check(t, c.knows(c.open("renamed", bootstrapToken), node("renamed", 2)))
}

func TestOtherCredentialsAreUsedAsTheyAre(t *testing.T) {
	c := newCluster(t)
	n := c.open("a", "admin-token")
	n.Rotate(t.Context())
	testbed.Check(t, c.knows(n, "Bearer admin-token"))
	testbed.WantEqual(t, "certificates", c.signed.Load(), 0)
}

func TestARenewalReplacesTheCertificateOfOpenConnections(t *testing.T) {
	for name, hours := range map[string]int32{"due": 9, "expired": 11} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t)
			c.age.Store(hours)
			n := c.open("a", bootstrapToken)
			testbed.Check(t, c.knows(n, node("a", 1)))
			testbed.Background(t, n.Rotate)
			testbed.Eventually(t, func() error { return c.knows(n, node("a", 2)) })
		})
	}
}

func TestTheServingCertificateIsSelfSignedUntilTheClusterSignsThatAddress(t *testing.T) {
	n := newCluster(t).open("a", "admin-token")
	signed := func(s *identity.Serving) error {
		pair, err := s.Certificate(nil)
		testbed.Check(t, err)
		leaf, err := x509.ParseCertificate(pair.Certificate[0])
		testbed.Check(t, err)
		if leaf.Subject.SerialNumber == "" {
			return errors.New("self-signed")
		}
		return nil
	}
	for _, address := range []string{"192.0.2.1", "192.0.2.2"} {
		serving, err := n.Serving(net.ParseIP(address))
		testbed.Check(t, err)
		testbed.WantError(t, signed(serving), "self-signed")
		stop := testbed.Background(t, serving.Rotate)
		testbed.Eventually(t, func() error { return signed(serving) })
		stop()
	}
}

package identity

import (
	"cmp"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/spare"
	"berth.io/berth/internal/kube"
)

const (
	// lastPoll is the longest pause between looks at a request, which a person may have to approve.
	lastPoll = 5 * time.Second
	// clockCheck bounds a sleep, since the clock may be set or the machine suspended.
	clockCheck = time.Hour
)

// certificate is a certificate that shares one file with its key, and the way to the next.
type certificate struct {
	path    string
	signer  string
	usage   certificatesv1.KeyUsage
	request x509.CertificateRequest
	// seed, if set, serves unless the file has a later one.
	seed *tls.Certificate
	log  *slog.Logger
}

// load returns nil if there is no certificate that says what the request does.
func (c *certificate) load() *tls.Certificate {
	pair, err := tls.LoadX509KeyPair(c.path, c.path)
	if err != nil || pair.Leaf.Subject.CommonName != c.request.Subject.CommonName || c.seed != nil && c.seed.Leaf.NotBefore.After(pair.Leaf.NotBefore) {
		return c.seed
	}
	for _, ip := range c.request.IPAddresses {
		if !slices.ContainsFunc(pair.Leaf.IPAddresses, ip.Equal) {
			return c.seed
		}
	}
	return &pair
}

// due lies between 70% and 90% of a certificate's life, so that nodes which
// joined together do not renew together.
func due(leaf *x509.Certificate) time.Time {
	percent := 70 + time.Duration(leaf.Raw[len(leaf.Raw)-1])%21
	return leaf.NotBefore.Add(leaf.NotAfter.Sub(leaf.NotBefore) / 100 * percent)
}

// keep renews the certificate whenever it is due or missing, until ctx ends.
func (c *certificate) keep(ctx context.Context, credentials func() *rest.Config) {
	for ctx.Err() == nil {
		if current := c.load(); current != nil && time.Now().Before(due(current.Leaf)) {
			_ = async.Sleep(ctx, min(time.Until(due(current.Leaf)), clockCheck))
			continue
		}
		_ = kube.Persist(ctx, c.log, func() error { return c.renew(ctx, credentials()) }) // Only ctx makes it fail.
		// A signer backdates, so a short certificate can be due as it arrives.
		if current := c.load(); current != nil {
			_ = async.Sleep(ctx, min(max(time.Until(current.Leaf.NotAfter)/2, time.Second), clockCheck))
		}
	}
}

// renew has a new key signed, and stores the two.
func (c *certificate) renew(ctx context.Context, credentials *rest.Config) error {
	client, err := kube.New(credentials)
	if err != nil {
		return err
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	request, err := cert.MakeCSRFromTemplate(key, &c.request)
	if err != nil {
		return err
	}
	signed, err := c.await(ctx, client, request)
	if err != nil {
		return fmt.Errorf("request a certificate from %s: %w", c.signer, err)
	}
	secret, err := keyutil.MarshalPrivateKeyToPEM(key)
	if err != nil {
		return err
	}
	pair, err := tls.X509KeyPair(signed, secret)
	if err != nil {
		return fmt.Errorf("the certificate from %s: %w", c.signer, err)
	}
	if err := os.MkdirAll(filepath.Dir(c.path), 0o700); err != nil {
		return err
	}
	c.log.Info("got a certificate", "signer", c.signer, "expires", pair.Leaf.NotAfter)
	return spare.Write(c.path, slices.Concat(signed, []byte("\n"), secret))
}

func (c *certificate) await(ctx context.Context, client *kube.Client, request []byte) ([]byte, error) {
	object, err := client.SigningRequests.Create(ctx, &certificatesv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "csr-"},
		Spec: certificatesv1.CertificateSigningRequestSpec{
			Request: request, SignerName: c.signer, Usages: []certificatesv1.KeyUsage{certificatesv1.UsageDigitalSignature, c.usage},
		},
	})
	for pause := 20 * time.Millisecond; err == nil; pause = min(pause*3/2, lastPoll) {
		if len(object.Status.Certificate) > 0 {
			return object.Status.Certificate, nil
		}
		for _, condition := range object.Status.Conditions {
			if condition.Type == certificatesv1.CertificateDenied || condition.Type == certificatesv1.CertificateFailed {
				return nil, fmt.Errorf("%s is %s: %s", object.Name, condition.Type, condition.Message)
			}
		}
		if err = async.Sleep(ctx, pause); err == nil {
			object, err = client.SigningRequests.Get(ctx, object.Name)
		}
	}
	return nil, err
}

// Serving is the certificate of a node's HTTPS API.
type Serving struct {
	node       *Node
	signed     *certificate
	selfSigned *tls.Certificate
}

// Serving returns the certificate for the node's name and that address.
func (n *Node) Serving(ip net.IP) (*Serving, error) {
	signed := n.certificate("kubelet-server-current.pem", certificatesv1.KubeletServingSignerName, certificatesv1.UsageServerAuth)
	signed.request.DNSNames, signed.request.IPAddresses = []string{n.name}, []net.IP{ip}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject: signed.request.Subject, DNSNames: signed.request.DNSNames, IPAddresses: signed.request.IPAddresses,
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(10, 0, 0),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	return &Serving{n, signed, &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}}, err
}

// Certificate is for tls.Config. It is self-signed until the cluster has signed one.
func (s *Serving) Certificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	return cmp.Or(s.signed.load(), s.selfSigned), nil
}

// Rotate asks the cluster for a certificate, and renews it, until ctx ends.
func (s *Serving) Rotate(ctx context.Context) {
	s.signed.keep(ctx, func() *rest.Config { return s.node.Config })
}

package identity

import (
	"cmp"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"net"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	"k8s.io/client-go/rest"
)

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

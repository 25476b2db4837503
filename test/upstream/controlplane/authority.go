package controlplane

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"testing"

	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"berth.io/berth/internal/testbed/guest/wire"
)

// authority signs the server's certificate and its clients'.
type authority struct {
	key         *ecdsa.PrivateKey
	certificate *x509.Certificate
	pem         []byte
}

// identity is a certificate and its key, as PEM.
type identity struct{ certificate, key []byte }

func newAuthority(t testing.TB) authority {
	t.Helper()
	key := newKey(t)
	certificate, err := cert.NewSelfSignedCACert(cert.Config{CommonName: "berth test"}, key)
	must(t, err)
	encoded, err := cert.EncodeCertificates(certificate)
	must(t, err)
	return authority{key, certificate, encoded}
}

func (a authority) server(t testing.TB) identity {
	t.Helper()
	return a.issue(t, &x509.Certificate{
		// Pods know the server by the second, that of the Service kubernetes, and the guest by the third.
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1), net.IPv4(10, 96, 0, 1), net.ParseIP(wire.Gateway)},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	})
}

func (a authority) client(t testing.TB, name string, groups []string) identity {
	t.Helper()
	return a.issue(t, &x509.Certificate{
		Subject:     pkix.Name{CommonName: name, Organization: groups},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	})
}

func (a authority) issue(t testing.TB, template *x509.Certificate) identity {
	t.Helper()
	key := newKey(t)
	template.NotBefore, template.NotAfter = a.certificate.NotBefore, a.certificate.NotAfter
	template.KeyUsage = x509.KeyUsageDigitalSignature
	der, err := x509.CreateCertificate(rand.Reader, template, a.certificate, key.Public(), a.key)
	must(t, err)
	encoded, err := cert.EncodeCertificates(&x509.Certificate{Raw: der})
	must(t, err)
	return identity{encoded, encodeKey(t, key)}
}

func newKey(t testing.TB) *ecdsa.PrivateKey {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	return key
}

func encodeKey(t testing.TB, key *ecdsa.PrivateKey) []byte {
	t.Helper()
	encoded, err := keyutil.MarshalPrivateKeyToPEM(key)
	must(t, err)
	return encoded
}

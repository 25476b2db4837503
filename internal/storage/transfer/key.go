package transfer

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
)

// PublicKey is an Ed25519 key in base64. Each end learns the other's through the API server, so there is no authority.
type PublicKey string

// Key is one end's secret for one transfer. It is kept only in memory.
type Key struct {
	Public      PublicKey
	certificate tls.Certificate
}

// NewKey makes a Key.
func NewKey() (Key, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return Key{}, err
	}
	// TLS needs a certificate, of which only the key is ever read.
	template := new(x509.Certificate)
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	return Key{PublicKey(base64.StdEncoding.EncodeToString(public)), tls.Certificate{Certificate: [][]byte{certificate}, PrivateKey: private}}, err
}

var errStranger = errors.New("the peer does not have the key that was pinned for this transfer")

// check fails unless the other end of a connection has this key. The handshake has made it prove that it does.
func (p PublicKey) check(state tls.ConnectionState) error {
	if len(state.PeerCertificates) > 0 {
		if key, ok := state.PeerCertificates[0].PublicKey.(ed25519.PublicKey); ok && PublicKey(base64.StdEncoding.EncodeToString(key)) == p {
			return nil
		}
	}
	return errStranger
}

// config is for either end of a connection with that peer.
func (k Key) config(peer PublicKey) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{k.certificate}, SessionTicketsDisabled: true,
		ClientAuth: tls.RequireAnyClientCert, InsecureSkipVerify: true, VerifyConnection: peer.check, //nolint:gosec // The key is pinned instead.
	}
}

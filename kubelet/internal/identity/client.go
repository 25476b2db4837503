// Package identity gets and renews a node's certificates through
// CertificateSigningRequests. A private key never leaves its directory.
package identity

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"path/filepath"
	"regexp"
	"sync"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/connrotation"

	"berth.io/berth/internal/kube"
)

const bootstrapToken = `^[a-z0-9]{6}\.[a-z0-9]{16}$`

// Node is how one node is known to its cluster.
type Node struct {
	// Config reaches the API server as the node, through every renewal.
	Config *rest.Config

	name, dir string
	given     *rest.Config
	log       *slog.Logger
	// client is nil if the given credentials are not a node's own to renew.
	client *certificate
}

// Open returns the node's identity. Given a bootstrap token, it first waits for a
// certificate, unless dir has one. Given the node's certificate, it goes on from
// that. Any other credentials are used as they are.
func Open(ctx context.Context, given *rest.Config, name, dir string, log *slog.Logger) (*Node, error) {
	n := &Node{Config: given, name: name, dir: dir, given: rest.CopyConfig(given), log: log}
	if err := rest.LoadTLSFiles(n.given); err != nil {
		return nil, err
	}
	client := n.certificate("kubelet-client-current.pem", certificatesv1.KubeAPIServerClientKubeletSignerName, certificatesv1.UsageClientAuth)
	pair, err := tls.X509KeyPair(n.given.CertData, n.given.KeyData)
	switch bootstraps, _ := regexp.MatchString(bootstrapToken, given.BearerToken); {
	case err == nil && pair.Leaf.Subject.CommonName == client.request.Subject.CommonName:
		client.seed = &pair
	case !bootstraps:
		return n, nil
	case client.load() == nil:
		log.Info("waiting for the cluster to approve and sign this node's certificate")
		if err := kube.Persist(ctx, log, func() error { return client.renew(ctx, n.given) }); err != nil {
			return nil, err
		}
	}
	n.client = client
	n.Config, err = presenting(client, n.given)
	return n, err
}

// Authority returns the certificates, as PEM, by which the node trusts its API server.
func (n *Node) Authority() []byte { return n.given.CAData }

// Rotate renews the client certificate in good time, until ctx ends.
func (n *Node) Rotate(ctx context.Context) {
	if n.client == nil {
		return
	}
	n.client.keep(ctx, func() *rest.Config {
		if current := n.client.load(); current == nil || time.Now().After(current.Leaf.NotAfter) {
			return n.given
		}
		return n.Config
	})
}

func (n *Node) certificate(file, signer string, usage certificatesv1.KeyUsage) *certificate {
	c := &certificate{path: filepath.Join(n.dir, file), signer: signer, usage: usage, log: n.log}
	c.request.Subject.CommonName, c.request.Subject.Organization = "system:node:"+n.name, []string{"system:nodes"}
	return c
}

// presenter follows a certificate's file, whoever renews it. The server judges a
// connection by the certificate with which it began, so a new one ends them all.
type presenter struct {
	next        http.RoundTripper
	certificate *certificate
	dialer      *connrotation.Dialer

	mu      sync.Mutex
	current *tls.Certificate
}

func presenting(c *certificate, given *rest.Config) (*rest.Config, error) {
	config := rest.AnonymousClientConfig(given)
	settings, err := rest.TLSConfigFor(config)
	if err != nil {
		return nil, fmt.Errorf("read the kubeconfig's TLS settings: %w", err)
	}
	if settings == nil {
		settings = new(tls.Config)
	}
	p := &presenter{certificate: c, current: c.load(), dialer: connrotation.NewDialer((&net.Dialer{Timeout: 30 * time.Second}).DialContext)}
	settings.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		p.mu.Lock()
		defer p.mu.Unlock()
		return p.current, nil
	}
	p.next = utilnet.SetTransportDefaults(&http.Transport{Proxy: config.Proxy, TLSClientConfig: settings, DialContext: p.dialer.DialContext})
	config.Transport, config.TLSClientConfig, config.Proxy = p, rest.TLSClientConfig{}, nil
	return config, nil
}

func (p *presenter) RoundTrip(request *http.Request) (*http.Response, error) {
	if p.renewed() {
		p.dialer.CloseAll()
	}
	return p.next.RoundTrip(request)
}

func (p *presenter) renewed() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if time.Now().Before(due(p.current.Leaf)) {
		return false
	}
	next := p.certificate.load()
	if next == nil || next.Leaf.Equal(p.current.Leaf) {
		return false
	}
	p.current = next
	return true
}

package drainhook

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"slices"
	"time"

	"k8s.io/client-go/util/cert"
)

const (
	// validity outlasts any process, and the key ends with its process.
	validity = 10 * 365 * 24 * time.Hour
	// mostAuthorities bounds the caBundle, and so the replicas. One whose authority is dropped while it runs adds it again.
	mostAuthorities = 16
)

// identity is one replica's certificate. Its key is kept only in memory, so replicas share no Secret.
type identity struct {
	serving tls.Certificate
	// authority has signed only that certificate, and its key is gone.
	authority *x509.Certificate
}

func newIdentity(host string) (i identity, _ error) {
	chain, key, err := cert.GenerateSelfSignedCertKeyWithOptions(cert.SelfSignedCertKeyOptions{Host: host, MaxAge: validity})
	if err != nil {
		return i, err
	}
	if i.serving, err = tls.X509KeyPair(chain, key); err != nil {
		return i, err
	}
	i.authority, err = x509.ParseCertificate(i.serving.Certificate[len(i.serving.Certificate)-1])
	return i, err
}

// addTo returns a caBundle that has the authority after the newest of the others, or nil if this one has it already.
func (i identity) addTo(bundle []byte) ([]byte, error) {
	others, _ := cert.ParseCertsPEM(bundle) // One that is empty or damaged starts afresh.
	if slices.ContainsFunc(others, i.authority.Equal) {
		return nil, nil
	}
	return cert.EncodeCertificates(append(others[max(len(others)-mostAuthorities+1, 0):], i.authority)...)
}

// publish keeps this replica's authority in the webhook's configuration, whoever replaces that.
func (h *hook) publish(ctx context.Context, name string) error {
	configuration, changed := h.configurations.Get(name).DeepCopy(), false
	if configuration == nil {
		return nil
	}
	for i := range configuration.Webhooks {
		client := &configuration.Webhooks[i].ClientConfig
		if bundle, err := h.identity.addTo(client.CABundle); err != nil {
			return err
		} else if bundle != nil {
			client.CABundle, changed = bundle, true
		}
	}
	if changed {
		_, err := h.Client.Webhooks.Update(ctx, configuration)
		return err
	}
	h.trusted.Store(true)
	return nil
}

package server_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"

	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet/internal/server"
)

// newGuard asks an API server on which each token is its user's name, until down is set.
func newGuard(t *testing.T, roots *x509.CertPool) (guard http.Handler, down *atomic.Bool) {
	rights := map[string][]string{"admin": {"get proxy", "create proxy"}, "reader": {"get proxy"}, "scraper": {"get metrics"}}
	scheme, down := runtime.NewScheme(), new(atomic.Bool)
	testbed.Check(t, authenticationv1.AddToScheme(scheme), authorizationv1.AddToScheme(scheme))
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		object, _, err := serializer.NewCodecFactory(scheme).UniversalDeserializer().Decode(body, nil, nil)
		if err != nil || down.Load() {
			w.WriteHeader(http.StatusInternalServerError)
			return
		}
		switch review := object.(type) {
		case *authenticationv1.TokenReview:
			review.Status.Authenticated, review.Status.User.Username = rights[review.Spec.Token] != nil, review.Spec.Token
		case *authorizationv1.SubjectAccessReview:
			a := review.Spec.ResourceAttributes
			review.Status.Allowed = a.Resource == "nodes" && a.Name == "node" && slices.Contains(rights[review.Spec.User], a.Verb+" "+a.Subresource)
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(object)
	}))
	t.Cleanup(api.Close)
	client, err := kube.New(&rest.Config{Host: api.URL})
	testbed.Check(t, err)
	return server.NewGuard(client, "node", roots, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})), down
}

// askAs takes a token, a space and a path.
func askAs(guard http.Handler, call string) int {
	token, path, _ := strings.Cut(call, " ")
	request := get(path)
	request.Header.Set("Authorization", "Bearer "+token)
	return ask(guard, request).Code
}

func TestACallerGetsOnlyWhatTheClusterAllowsIt(t *testing.T) {
	guard, _ := newGuard(t, x509.NewCertPool())
	for call, want := range map[string]int{
		" /healthz": 401, "stranger /healthz": 401,
		"scraper /metrics/resource": 200, "scraper /stats/summary": 403, "scraper /pods": 403, "scraper /containerLogs/n/p/c": 403,
		"reader /pods": 200, "reader /containerLogs/n/p/c": 200,
		// These are GETs too, as a WebSocket's is.
		"reader /exec/n/p/c": 403, "reader /attach/n/p/c": 403, "reader /portForward/n/p": 403, "admin /exec/n/p/c": 200,
	} {
		testbed.WantEqual(t, call, askAs(guard, call), want)
	}
}

func TestWhileTheClusterIsAwayOnlyWhatItAllowedGoesOn(t *testing.T) {
	guard, down := newGuard(t, x509.NewCertPool())
	testbed.WantEqual(t, "before", askAs(guard, "reader /containerLogs/n/p/c"), 200)
	down.Store(true)
	for call, want := range map[string]int{"reader /containerLogs/n/p/c": 200, "reader /exec/n/p/c": 503, "admin /pods": 401} {
		testbed.WantEqual(t, call, askAs(guard, call), want)
	}
}

func TestACertificateCountsOnlyIfItIsTrustedCurrentAndAClients(t *testing.T) {
	roots := x509.NewCertPool()
	guard, _ := newGuard(t, roots)
	for name, c := range map[string]struct {
		trusted bool
		usage   x509.ExtKeyUsage
		lasts   time.Duration
		want    int
	}{
		"sound": {true, x509.ExtKeyUsageClientAuth, time.Hour, 200}, "untrusted": {false, x509.ExtKeyUsageClientAuth, time.Hour, 401},
		"a server's": {true, x509.ExtKeyUsageServerAuth, time.Hour, 401}, "expired": {true, x509.ExtKeyUsageClientAuth, -time.Hour, 401},
	} {
		public, key, err := ed25519.GenerateKey(nil)
		testbed.Check(t, err)
		template := &x509.Certificate{Subject: pkix.Name{CommonName: "admin"}, NotAfter: time.Now().Add(c.lasts), ExtKeyUsage: []x509.ExtKeyUsage{c.usage}}
		der, err := x509.CreateCertificate(rand.Reader, template, template, public, key)
		testbed.Check(t, err)
		certificate, err := x509.ParseCertificate(der)
		testbed.Check(t, err)
		if c.trusted {
			roots.AddCert(certificate)
		}
		request := get("/pods")
		request.TLS = &tls.ConnectionState{PeerCertificates: []*x509.Certificate{certificate}}
		testbed.WantEqual(t, name, ask(guard, request).Code, c.want)
	}
}

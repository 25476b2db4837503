package server

import (
	"context"
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	"k8s.io/apimachinery/pkg/util/cache"

	"berth.io/berth/internal/kube"
)

const (
	// remembered is how long an acceptance lasts. A refusal is never remembered.
	remembered  = time.Minute
	maxVerdicts = 256
)

var errUnknown = errors.New("present a client certificate or a bearer token that the cluster accepts")

// Guard lets through only callers whom the API server knows and allows.
type Guard struct {
	client   *kube.Client
	node     string
	roots    *x509.CertPool
	next     http.Handler
	verdicts *cache.LRUExpireCache
}

// NewGuard guards next, the API of that node. Client certificates must lead to one of roots.
func NewGuard(client *kube.Client, node string, roots *x509.CertPool, next http.Handler) *Guard {
	return &Guard{client, node, roots, next, cache.NewLRUExpireCache(maxVerdicts)}
}

func (g *Guard) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	user, err := g.authenticate(r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusUnauthorized)
		return
	}
	verb, subresources := rights(r)
	for _, subresource := range subresources {
		if allowed, err := g.authorize(r.Context(), user, verb, subresource); err != nil {
			http.Error(w, "the API server cannot be asked about this request", http.StatusServiceUnavailable)
			return
		} else if allowed {
			g.next.ServeHTTP(w, r)
			return
		}
	}
	http.Error(w, fmt.Sprintf("user %q may not %s nodes/%s of %s", user.Username, verb, subresources[0], g.node), http.StatusForbidden)
}

// rights returns the verb, and the subresources of the Node of which any one suffices.
func rights(r *http.Request) (verb string, subresources []string) {
	switch area, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/"); area {
	case "stats", "metrics":
		return "get", []string{area}
	case "pods", "healthz":
		return "get", []string{area, "proxy"}
	case "containerLogs":
		return "get", []string{"proxy"}
	default:
		// A WebSocket begins with a GET, and must not enter a container on the right to read.
		return "create", []string{"proxy"}
	}
}

func (g *Guard) authenticate(r *http.Request) (user authenticationv1.UserInfo, err error) {
	if r.TLS != nil && len(r.TLS.PeerCertificates) > 0 {
		leaf, chain := r.TLS.PeerCertificates[0], x509.NewCertPool()
		for _, link := range r.TLS.PeerCertificates[1:] {
			chain.AddCert(link)
		}
		_, err := leaf.Verify(x509.VerifyOptions{Roots: g.roots, Intermediates: chain, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}})
		if err == nil && leaf.Subject.CommonName != "" {
			return authenticationv1.UserInfo{Username: leaf.Subject.CommonName, Groups: append([]string{"system:authenticated"}, leaf.Subject.Organization...)}, nil
		}
	}
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") || token == "" {
		return user, errUnknown
	}
	key := sha256.Sum256([]byte(token))
	if known, ok := g.verdicts.Get(key); ok {
		return known.(authenticationv1.UserInfo), nil
	}
	review, err := g.client.TokenReviews.Create(r.Context(), &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}})
	if err != nil || !review.Status.Authenticated {
		return user, errUnknown
	}
	g.verdicts.Add(key, review.Status.User, remembered)
	return review.Status.User, nil
}

func (g *Guard) authorize(ctx context.Context, user authenticationv1.UserInfo, verb, subresource string) (bool, error) {
	key := fmt.Sprintf("%q %q %q %q %s %s", user.Username, user.UID, user.Groups, user.Extra, verb, subresource)
	if _, ok := g.verdicts.Get(key); ok {
		return true, nil
	}
	spec := authorizationv1.SubjectAccessReviewSpec{
		User: user.Username, UID: user.UID, Groups: user.Groups, Extra: map[string]authorizationv1.ExtraValue{},
		ResourceAttributes: &authorizationv1.ResourceAttributes{Verb: verb, Version: "v1", Resource: "nodes", Subresource: subresource, Name: g.node},
	}
	for name, values := range user.Extra {
		spec.Extra[name] = authorizationv1.ExtraValue(values)
	}
	review, err := g.client.AccessReviews.Create(ctx, &authorizationv1.SubjectAccessReview{Spec: spec})
	if err != nil || !review.Status.Allowed {
		return false, err
	}
	g.verdicts.Add(key, true, remembered)
	return true, nil
}

package member

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/kube"
)

const (
	// apiService names the copy of the API server's own Service, as no namespace could.
	apiService = "default.kubernetes"
	// oldestToken is the age at which even a long-lived token is replaced.
	oldestToken = 24 * time.Hour
)

// Services implements kubelet.Cluster. It asks each time, since a watch would
// cost every node the memory for all of the cluster's Services.
func (m *Member) Services(ctx context.Context, pod *corev1.Pod) ([]*corev1.Service, error) {
	api, err := m.services(ctx, apiService, m.Client.Services.In(metav1.NamespaceDefault).Where(metav1.ObjectNameField, "kubernetes"))
	if err != nil || !ptr.Deref(pod.Spec.EnableServiceLinks, true) {
		return api, err
	}
	own, err := m.services(ctx, pod.Namespace, m.Client.Services.In(pod.Namespace))
	return slices.Concat(api, own), err
}

func (m *Member) services(ctx context.Context, name string, selection kube.Resource[*corev1.Service]) ([]*corev1.Service, error) {
	return fetch(ctx, m, reference{servicesKind, "", name}, func(ctx context.Context) ([]*corev1.Service, string, error) {
		services, err := selection.List(ctx)
		versions := sha256.New()
		for _, s := range services {
			fmt.Fprintln(versions, s.UID, s.ResourceVersion)
			s.ObjectMeta = metav1.ObjectMeta{Name: s.Name}
		}
		return services, string(versions.Sum(nil)), err
	})
}

type token struct {
	Text    string    `json:"text"`
	Renew   time.Time `json:"renew"`
	Expires time.Time `json:"expires,omitzero"`
}

// Token implements kubelet.Cluster.
func (m *Member) Token(ctx context.Context, pod *corev1.Pod, projection *corev1.ServiceAccountTokenProjection) (string, error) {
	current, err := m.token(ctx, pod, projection)
	return current.Text, err
}

// DriverToken implements volume.ControlPlane.
func (m *Member) DriverToken(ctx context.Context, pod *corev1.Pod, request storagev1.TokenRequest) (authenticationv1.TokenRequestStatus, error) {
	current, err := m.token(ctx, pod, &corev1.ServiceAccountTokenProjection{Audience: request.Audience, ExpirationSeconds: request.ExpirationSeconds})
	return authenticationv1.TokenRequestStatus{Token: current.Text, ExpirationTimestamp: metav1.NewTime(cmp.Or(current.Expires, current.Renew))}, err
}

// token replaces one at four fifths of its life.
func (m *Member) token(ctx context.Context, pod *corev1.Pod, projection *corev1.ServiceAccountTokenProjection) (token, error) {
	r := tokenReference(pod, projection)
	if last, err := get[token](m.copies, r); err == nil && time.Now().Before(last.Renew) {
		return last, nil
	}
	spec := authenticationv1.TokenRequestSpec{
		ExpirationSeconds: projection.ExpirationSeconds,
		BoundObjectRef:    &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID},
	}
	if projection.Audience != "" {
		spec.Audiences = []string{projection.Audience}
	}
	return fetch(ctx, m, r, func(ctx context.Context) (token, string, error) {
		reply, err := m.Client.Token(ctx, pod.Namespace, pod.Spec.ServiceAccountName, spec)
		if err != nil {
			return token{}, "", fmt.Errorf("get a token of service account %s: %w", pod.Spec.ServiceAccountName, err)
		}
		life := time.Duration(ptr.Deref(reply.Spec.ExpirationSeconds, 0)) * time.Second
		return token{reply.Status.Token, time.Now().Add(min(life/5*4, oldestToken)), reply.Status.ExpirationTimestamp.Time}, "", nil
	})
}

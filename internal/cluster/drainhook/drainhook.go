// Package drainhook is the admission webhook through which kubectl drain moves volumes. It answers an eviction from
// a cordoned node by making a VolumeMove, and holds the drain until that has ended. It never evicts or copies: the
// mover does. Its only record is the VolumeMove, so every replica of the controller serves it, whether or not it leads.
package drainhook

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/nodecapacity"
)

const (
	// Name is that of the chart's ValidatingWebhookConfiguration and Service.
	Name = "berth-drain"
	// account is the service account as which the mover evicts.
	account = "berth-controller"
	// answerTimeout is less than the chart's timeoutSeconds, after which the API server lets the eviction through.
	answerTimeout  = 3 * time.Second
	mostReviewSize = 1 << 20
)

// Config configures Serve.
type Config struct {
	Client *kube.Client
	// Namespace is where berth is installed.
	Namespace string
	Log       *slog.Logger
}

type hook struct {
	Config
	identity identity
	// moves is indexed by claimKey, podKey and nodeKey, and nodes by their IDs.
	moves          *kube.Cache[*v1alpha1.VolumeMove]
	nodes          *kube.Cache[*corev1.Node]
	configurations *kube.Cache[*registrationv1.ValidatingWebhookConfiguration]

	moveWork, trustWork kube.Queue
	// trusted is set once the API server has been given this replica's certificate.
	trusted atomic.Bool
}

// Serve answers the API server over TLS on listener, which it closes, until ctx ends.
func Serve(ctx context.Context, listener net.Listener, config Config) error {
	defer listener.Close()
	identity, err := newIdentity(Name + "." + config.Namespace + ".svc")
	if err != nil {
		return fmt.Errorf("make the drain webhook's certificate: %w", err)
	}
	h := &hook{Config: config, identity: identity, moveWork: kube.NewQueue("move"), trustWork: kube.NewQueue("webhook")}
	var tasks sync.WaitGroup
	defer tasks.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	_ = kube.Follow(ctx, &tasks, h.makeCaches()...) // If ctx has ended, all that follows only shuts down.
	tasks.Go(func() { h.moveWork.Work(ctx, h.Log, 1, h.withdraw) })
	tasks.Go(func() { h.trustWork.Work(ctx, h.Log, 1, h.publish) })

	mux := http.NewServeMux()
	mux.HandleFunc("POST /evictions", h.review)
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if !h.trusted.Load() {
			http.Error(w, "its certificate is not in the ValidatingWebhookConfiguration "+Name, http.StatusServiceUnavailable)
		}
	})
	return socket.Serve(ctx, tls.NewListener(listener, &tls.Config{MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{identity.serving}}), mux)
}

func (h *hook) makeCaches() []kube.Follower {
	h.moves = h.Client.Moves.Cache(kube.CacheOptions[*v1alpha1.VolumeMove]{
		Index:    moveKeys,
		OnChange: func(old, current *v1alpha1.VolumeMove) { h.moveWork.Add(kube.Either(old, current).Name) },
	})
	h.nodes = h.Client.Nodes.Cache(kube.CacheOptions[*corev1.Node]{
		Trim:  func(node *corev1.Node) { node.Status = corev1.NodeStatus{} },
		Index: func(node *corev1.Node) []string { return []string{nodecapacity.NodeID(node)} },
		OnChange: func(old, current *corev1.Node) {
			for _, move := range h.moves.Indexed(nodeKey(kube.Either(old, current).Name)) {
				h.moveWork.Add(move.Name)
			}
		},
	})
	// The selector lets RBAC allow only this one object.
	h.configurations = h.Client.Webhooks.Where("metadata.name", Name).Cache(kube.CacheOptions[*registrationv1.ValidatingWebhookConfiguration]{
		OnChange: func(_, _ *registrationv1.ValidatingWebhookConfiguration) { h.trustWork.Add(Name) },
	})
	return []kube.Follower{h.moves, h.nodes, h.configurations}
}

// review answers an AdmissionReview. The API server lets an eviction through if the answer is an HTTP error.
func (h *hook) review(w http.ResponseWriter, r *http.Request) {
	var review admissionv1.AdmissionReview
	var body policyv1.Eviction
	err := json.NewDecoder(http.MaxBytesReader(w, r.Body, mostReviewSize)).Decode(&review)
	request := review.Request
	if err != nil || request == nil || request.SubResource != "eviction" || request.Namespace == "" || request.Name == "" || json.Unmarshal(request.Object.Raw, &body) != nil {
		http.Error(w, "this is not an AdmissionReview of an eviction", http.StatusBadRequest)
		return
	}
	options := body.DeleteOptions
	if options == nil {
		options = new(metav1.DeleteOptions)
	}
	var a answer
	dryRun := request.DryRun != nil && *request.DryRun || len(options.DryRun) > 0
	if !dryRun && request.UserInfo.Username != "system:serviceaccount:"+h.Namespace+":"+account {
		var uid types.UID
		if options.Preconditions != nil && options.Preconditions.UID != nil {
			uid = *options.Preconditions.UID
		}
		ctx, cancel := context.WithTimeout(r.Context(), answerTimeout)
		defer cancel()
		a = h.decide(ctx, v1alpha1.MovingPod{Namespace: request.Namespace, Name: request.Name, UID: uid})
	}
	review.Request, review.Response = nil, a.response(request.UID)
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(review) // It fails only if the caller has gone.
}

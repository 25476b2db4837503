// Package kube is berth's client of the Kubernetes API: typed calls, caches and
// work queues for the few kinds that it uses. It decides nothing.
package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	policyv1 "k8s.io/api/policy/v1"
	resourceapi "k8s.io/api/resource/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/snapshot"
)

// Client reaches one API server. A namespaced Resource spans all namespaces until In narrows it.
type Client struct {
	Pools             Resource[*v1alpha1.Pool]
	NodeStorages      Resource[*v1alpha1.NodeStorage]
	Volumes           Resource[*v1alpha1.Volume]
	Moves             Resource[*v1alpha1.VolumeMove]
	Nodes             Resource[*corev1.Node]
	Pods              Resource[*corev1.Pod]
	Claims            Resource[*corev1.PersistentVolumeClaim]
	PersistentVolumes Resource[*corev1.PersistentVolume]
	// Snapshots and SnapshotContents are NotFound in a cluster that lacks their CRDs.
	Snapshots         Resource[*snapshot.VolumeSnapshot]
	SnapshotContents  Resource[*snapshot.VolumeSnapshotContent]
	Events            Resource[*corev1.Event]
	Classes           Resource[*storagev1.StorageClass]
	Capacities        Resource[*storagev1.CSIStorageCapacity]
	Leases            Resource[*coordinationv1.Lease]
	DeviceClasses     Resource[*resourceapi.DeviceClass]
	ResourceSlices    Resource[*resourceapi.ResourceSlice]
	ResourceClaims    Resource[*resourceapi.ResourceClaim]
	ConfigMaps        Resource[*corev1.ConfigMap]
	Secrets           Resource[*corev1.Secret]
	Services          Resource[*corev1.Service]
	CSIDrivers        Resource[*storagev1.CSIDriver]
	CSINodes          Resource[*storagev1.CSINode]
	RuntimeClasses    Resource[*nodev1.RuntimeClass]
	VolumeAttachments Resource[*storagev1.VolumeAttachment]
	SigningRequests   Resource[*certificatesv1.CertificateSigningRequest]
	TokenReviews      Resource[*authenticationv1.TokenReview]
	AccessReviews     Resource[*authorizationv1.SubjectAccessReview]
	Webhooks          Resource[*registrationv1.ValidatingWebhookConfiguration]

	Namespaces       Resource[*corev1.Namespace]
	Backups          Resource[*v1alpha1.Backup]
	BackupPolicies   Resource[*v1alpha1.BackupPolicy]
	SnapshotPolicies Resource[*v1alpha1.SnapshotPolicy]
	// GroupSnapshotContents cannot be listed, and are NotFound in a cluster that lacks their CRD.
	GroupSnapshotContents Resource[*snapshot.VolumeGroupSnapshotContent]

	tokens Resource[*authenticationv1.TokenRequest]
	scheme *runtime.Scheme
	config *rest.Config
}

// Load reads a kubeconfig file. With no path it looks where kubectl does, and
// then at the pod's service account. It returns the default namespace too.
func Load(path, context string) (config *rest.Config, namespace string, err error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = path
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: context})
	if config, err = loader.ClientConfig(); clientcmd.IsEmptyConfig(err) {
		return nil, "", errors.New("no cluster is configured: give --kubeconfig, or set KUBECONFIG")
	}
	if err == nil {
		namespace, _, err = loader.Namespace()
	}
	if err != nil {
		return nil, "", fmt.Errorf("read the kubeconfig: %w", err)
	}
	return config, namespace, nil
}

// New returns a client. It makes no call. Unless config sets a rate, it leaves
// throttling to the server's priority and fairness.
func New(config *rest.Config) (*Client, error) {
	scheme := runtime.NewScheme()
	kinds := runtime.NewSchemeBuilder(v1alpha1.AddToScheme, corev1.AddToScheme, storagev1.AddToScheme, coordinationv1.AddToScheme, resourceapi.AddToScheme,
		authenticationv1.AddToScheme, authorizationv1.AddToScheme, certificatesv1.AddToScheme, nodev1.AddToScheme, registrationv1.AddToScheme, snapshot.AddToScheme)
	if err := kinds.AddToScheme(scheme); err != nil {
		return nil, err
	}
	config = rest.CopyConfig(config)
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	if config.QPS == 0 {
		config.QPS = -1
	}
	if err := rest.SetKubernetesDefaults(config); err != nil {
		return nil, err
	}
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return fencing{next} })
	transport, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, err
	}
	group := func(version schema.GroupVersion, contentType string) *rest.RESTClient {
		config := *config
		config.GroupVersion, config.APIPath = &version, "/apis"
		config.ContentType, config.AcceptContentTypes = contentType, contentType+","+runtime.ContentTypeJSON
		if version.Group == "" {
			config.APIPath = "/api"
		}
		client, failure := rest.RESTClientForConfigAndClient(&config, transport)
		err = errors.Join(err, failure)
		return client
	}
	builtIn := func(version schema.GroupVersion) *rest.RESTClient { return group(version, runtime.ContentTypeProtobuf) }
	berth, snapshots := group(v1alpha1.GroupVersion, runtime.ContentTypeJSON), group(snapshot.GroupVersion(), runtime.ContentTypeJSON)
	core, storage, devices := builtIn(corev1.SchemeGroupVersion), builtIn(storagev1.SchemeGroupVersion), builtIn(resourceapi.SchemeGroupVersion)
	authentication := builtIn(authenticationv1.SchemeGroupVersion)
	client := &Client{
		Pools:             resource[v1alpha1.Pool](berth, v1alpha1.PoolResource),
		NodeStorages:      resource[v1alpha1.NodeStorage](berth, v1alpha1.NodeStorageResource),
		Volumes:           resource[v1alpha1.Volume](berth, v1alpha1.VolumeResource),
		Moves:             resource[v1alpha1.VolumeMove](berth, v1alpha1.VolumeMoveResource),
		Nodes:             resource[corev1.Node](core, "nodes"),
		Pods:              resource[corev1.Pod](core, "pods"),
		Claims:            resource[corev1.PersistentVolumeClaim](core, "persistentvolumeclaims"),
		PersistentVolumes: resource[corev1.PersistentVolume](core, "persistentvolumes"),
		Snapshots:         resource[snapshot.VolumeSnapshot](snapshots, "volumesnapshots"),
		SnapshotContents:  resource[snapshot.VolumeSnapshotContent](snapshots, "volumesnapshotcontents"),
		Events:            resource[corev1.Event](core, "events"),
		Classes:           resource[storagev1.StorageClass](storage, "storageclasses"),
		Capacities:        resource[storagev1.CSIStorageCapacity](storage, "csistoragecapacities"),
		Leases:            resource[coordinationv1.Lease](builtIn(coordinationv1.SchemeGroupVersion), "leases"),
		DeviceClasses:     resource[resourceapi.DeviceClass](devices, "deviceclasses"),
		ResourceSlices:    resource[resourceapi.ResourceSlice](devices, "resourceslices"),
		ResourceClaims:    resource[resourceapi.ResourceClaim](devices, "resourceclaims"),
		ConfigMaps:        resource[corev1.ConfigMap](core, "configmaps"),
		Secrets:           resource[corev1.Secret](core, "secrets"),
		Services:          resource[corev1.Service](core, "services"),
		CSIDrivers:        resource[storagev1.CSIDriver](storage, "csidrivers"),
		CSINodes:          resource[storagev1.CSINode](storage, "csinodes"),
		RuntimeClasses:    resource[nodev1.RuntimeClass](builtIn(nodev1.SchemeGroupVersion), "runtimeclasses"),
		VolumeAttachments: resource[storagev1.VolumeAttachment](storage, "volumeattachments"),
		SigningRequests:   resource[certificatesv1.CertificateSigningRequest](builtIn(certificatesv1.SchemeGroupVersion), "certificatesigningrequests"),
		TokenReviews:      resource[authenticationv1.TokenReview](authentication, "tokenreviews"),
		AccessReviews:     resource[authorizationv1.SubjectAccessReview](builtIn(authorizationv1.SchemeGroupVersion), "subjectaccessreviews"),
		Webhooks:          resource[registrationv1.ValidatingWebhookConfiguration](builtIn(registrationv1.SchemeGroupVersion), "validatingwebhookconfigurations"),
		tokens:            resource[authenticationv1.TokenRequest](core, "serviceaccounts"),
		scheme:            scheme,
	}
	client.Namespaces, client.config = resource[corev1.Namespace](core, "namespaces"), config
	client.Backups, client.BackupPolicies = resource[v1alpha1.Backup](berth, v1alpha1.BackupResource), resource[v1alpha1.BackupPolicy](berth, v1alpha1.BackupPolicyResource)
	client.SnapshotPolicies = resource[v1alpha1.SnapshotPolicy](berth, v1alpha1.SnapshotPolicyResource)
	client.GroupSnapshotContents = resource[snapshot.VolumeGroupSnapshotContent](group(snapshot.GroupAPIGroupVersion(), runtime.ContentTypeJSON), "volumegroupsnapshotcontents")
	return client, err
}

// Fence returns a context that ends when its owner loses the right to write. It
// is asked before each write, so it can notice a deadline that no timer has yet.
type Fence func() context.Context

type fenceKey struct{}

// WithFence makes every Client refuse the writes made under ctx, and abort those in
// flight, once the fence's context has ended. This outlasts context.WithoutCancel.
func WithFence(ctx context.Context, fence Fence) context.Context {
	return context.WithValue(ctx, fenceKey{}, fence)
}

// fencing is the transport that applies a request's Fence.
type fencing struct{ http.RoundTripper }

func (f fencing) RoundTrip(r *http.Request) (*http.Response, error) {
	if fence, ok := r.Context().Value(fenceKey{}).(Fence); ok && r.Method != http.MethodGet {
		allowed := fence()
		if err := context.Cause(allowed); err != nil {
			return nil, err
		}
		ctx, abort := context.WithCancel(r.Context()) // Otherwise it ends with the call's own timeout.
		defer context.AfterFunc(allowed, abort)()
		r = r.WithContext(ctx)
	}
	return f.RoundTripper.RoundTrip(r)
}

// ResourceClaim reads a claim from the server.
func (c *Client) ResourceClaim(ctx context.Context, namespace, name string) (*resourceapi.ResourceClaim, error) {
	return c.ResourceClaims.In(namespace).Get(ctx, name)
}

// ConfigMap reads a ConfigMap from the server.
func (c *Client) ConfigMap(ctx context.Context, namespace, name string) (*corev1.ConfigMap, error) {
	return c.ConfigMaps.In(namespace).Get(ctx, name)
}

// Evict deletes that very pod, unless a disruption budget forbids it. One that is gone is no error.
func (c *Client) Evict(ctx context.Context, pod *corev1.Pod) error {
	return c.evict(ctx, pod, metav1.DeleteOptions{})
}

// CheckEviction fails as Evict would, and changes nothing.
func (c *Client) CheckEviction(ctx context.Context, pod *corev1.Pod) error {
	return c.evict(ctx, pod, metav1.DeleteOptions{DryRun: []string{metav1.DryRunAll}})
}

// EvictNow is Evict with no grace period, so it waits for no kubelet.
func (c *Client) EvictNow(ctx context.Context, pod *corev1.Pod) error {
	return c.evict(ctx, pod, metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))})
}

func (c *Client) evict(ctx context.Context, pod *corev1.Pod, options metav1.DeleteOptions) error {
	options.Preconditions = metav1.NewUIDPreconditions(string(pod.UID))
	body, err := json.Marshal(policyv1.Eviction{
		TypeMeta: metav1.TypeMeta{APIVersion: "policy/v1", Kind: "Eviction"}, ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name},
		DeleteOptions: &options,
	})
	if err != nil {
		return err
	}
	request := c.Pods.In(pod.Namespace).request("POST").Name(pod.Name).SubResource("eviction").MaxRetries(0)
	return IgnoreNotFound(request.SetHeader("Content-Type", runtime.ContentTypeJSON).Body(body).Timeout(callTimeout).Do(ctx).Error())
}

package manifest

import (
	"reflect"
	"slices"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	resourceapi "k8s.io/api/resource/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/snapshot"
)

// Object is a pointer to one of the kinds that New knows, with its TypeMeta set.
type Object interface {
	metav1.Object
	runtime.Object
}

// Key identifies an object. Namespace is empty for a class or Pool.
type Key struct {
	Kind, Namespace, Name string
}

// KeyOf returns an object's key, even if its TypeMeta is not set.
func KeyOf(object Object) Key {
	key := Key{object.GetObjectKind().GroupVersionKind().Kind, object.GetNamespace(), object.GetName()}
	if key.Kind == "" {
		key.Kind = reflect.TypeOf(object).Elem().Name()
	}
	return key
}

// String is "Pod default/web", or "Pool fast".
func (k Key) String() string {
	if k.Namespace == "" {
		return k.Kind + " " + k.Name
	}
	return k.Kind + " " + k.Namespace + "/" + k.Name
}

type kind struct {
	name       string
	apiVersion string
	namespaced bool
	empty      Object
}

func kinds() []kind {
	return []kind{
		{"Pod", "v1", true, (*corev1.Pod)(nil)},
		{"ConfigMap", "v1", true, (*corev1.ConfigMap)(nil)},
		{"Secret", "v1", true, (*corev1.Secret)(nil)},
		{"Service", "v1", true, (*corev1.Service)(nil)},
		{"PersistentVolumeClaim", "v1", true, (*corev1.PersistentVolumeClaim)(nil)},
		{"StorageClass", "storage.k8s.io/v1", false, (*storagev1.StorageClass)(nil)},
		{"VolumeSnapshot", snapshot.APIVersion, true, (*snapshot.VolumeSnapshot)(nil)},
		{"VolumeSnapshotClass", snapshot.APIVersion, false, (*snapshot.VolumeSnapshotClass)(nil)},
		{"VolumeGroupSnapshot", snapshot.GroupAPIVersion, true, (*snapshot.VolumeGroupSnapshot)(nil)},
		{"VolumeGroupSnapshotClass", snapshot.GroupAPIVersion, false, (*snapshot.VolumeGroupSnapshotClass)(nil)},
		{"SnapshotPolicy", v1alpha1.GroupVersion.String(), false, (*v1alpha1.SnapshotPolicy)(nil)},
		{"BackupPolicy", v1alpha1.GroupVersion.String(), false, (*v1alpha1.BackupPolicy)(nil)},
		{"Backup", v1alpha1.GroupVersion.String(), true, (*v1alpha1.Backup)(nil)},
		{"Pool", v1alpha1.GroupVersion.String(), false, (*v1alpha1.Pool)(nil)},
		{"ResourceClaim", "resource.k8s.io/v1", true, (*resourceapi.ResourceClaim)(nil)},
		{"ResourceClaimTemplate", "resource.k8s.io/v1", true, (*resourceapi.ResourceClaimTemplate)(nil)},
		{"DeviceClass", "resource.k8s.io/v1", false, (*resourceapi.DeviceClass)(nil)},
		{"ResourceSlice", "resource.k8s.io/v1", false, (*resourceapi.ResourceSlice)(nil)},
		{"RuntimeClass", "node.k8s.io/v1", false, (*nodev1.RuntimeClass)(nil)},
		{"Deployment", "apps/v1", true, (*appsv1.Deployment)(nil)},
		{"ReplicaSet", "apps/v1", true, (*appsv1.ReplicaSet)(nil)},
		{"StatefulSet", "apps/v1", true, (*appsv1.StatefulSet)(nil)},
		{"DaemonSet", "apps/v1", true, (*appsv1.DaemonSet)(nil)},
		{"Job", "batch/v1", true, (*batchv1.Job)(nil)},
	}
}

func kindNamed(name string) (kind, bool) {
	for _, k := range kinds() {
		if k.name == name {
			return k, true
		}
	}
	return kind{}, false
}

// New returns an object of that kind with only its TypeMeta set, or false for
// a kind that berth does not read.
func New(kind string) (Object, bool) {
	k, ok := kindNamed(kind)
	if !ok {
		return nil, false
	}
	object := reflect.New(reflect.TypeOf(k.empty).Elem()).Interface().(Object)
	object.GetObjectKind().SetGroupVersionKind(schema.FromAPIVersionAndKind(k.apiVersion, k.name))
	return object, true
}

// clusterKinds do nothing on one machine, and are skipped.
const clusterKinds = `Namespace ServiceAccount Role RoleBinding ClusterRole ClusterRoleBinding
	Endpoints EndpointSlice Ingress IngressClass NetworkPolicy Gateway GatewayClass HTTPRoute GRPCRoute
	HorizontalPodAutoscaler PodDisruptionBudget PriorityClass ResourceQuota LimitRange PodSecurityPolicy
	CustomResourceDefinition APIService MutatingWebhookConfiguration ValidatingWebhookConfiguration
	ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding MutatingAdmissionPolicy MutatingAdmissionPolicyBinding
	FlowSchema PriorityLevelConfiguration CertificateSigningRequest Lease Event Node ControllerRevision PodTemplate
	CSIDriver CSINode CSIStorageCapacity VolumeAttachment
	ServiceMonitor PodMonitor PrometheusRule`

func onlyClustersNeed(kind string) bool { return slices.Contains(strings.Fields(clusterKinds), kind) }

// unreadKind says why a kind that is neither read nor skipped is an error.
// Skipping these would leave out pods or data that the user expects.
func unreadKind(name string) string {
	const refused = "not supported by berth: "
	switch name {
	case "CronJob":
		return refused + "nothing runs on a schedule; start a Job from a systemd timer or cron"
	case "ReplicationController":
		return refused + "the kind is superseded; use a Deployment"
	case "PersistentVolume":
		return refused + "a claim gets a new volume from a Pool; use a hostPath volume for data that exists"
	case "VolumeSnapshotContent", "VolumeGroupSnapshotContent":
		return refused + "a snapshot lives in its volume's Pool; use a VolumeSnapshot"
	case "Kustomization":
		return refused + "kustomizations are not built; pipe in the output of kubectl kustomize"
	}
	var read []string
	for _, k := range kinds() {
		read = append(read, k.name)
	}
	known := slices.Concat(read, []string{"List"}, strings.Fields(clusterKinds))
	return "unknown kind " + strconv.Quote(shorten(name)) + "; " + didYouMean(name, known, "berth reads "+strings.Join(read, ", "))
}

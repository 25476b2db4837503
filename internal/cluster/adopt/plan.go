package adopt

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
)

// controllerName is what the chart calls the controller's Deployment and ClusterRoleBinding.
const controllerName = "berth-controller"

// Request is what the operator asks for. Namespace, Claim and Class are required.
type Request struct {
	Namespace, Claim, Class string
	Node, Image             string
	Size                    resource.Quantity
	Privileged              bool
}

// Plan returns the claim's unfinished adoption, or else a new one. It changes nothing.
func Plan(ctx context.Context, client *kube.Client, request Request) (*Adoption, error) {
	if a, err := Find(ctx, client, request.Namespace, request.Claim); err != nil {
		return nil, err
	} else if a != nil {
		return a, a.agreesWith(request)
	}
	f, err := look(ctx, client, request)
	if err != nil {
		return nil, err
	}
	record, err := f.plan(request)
	if err != nil {
		return nil, Refusal{err}
	}
	if record.ID = rand.String(10); record.Image == "" {
		if record.Image, err = installedImage(ctx, client); err != nil {
			return nil, refuse("give --image, since berth's own cannot be found: %w", err)
		}
	}
	a := &Adoption{Record: record, client: client, old: f.old}
	return a, a.rehearse(ctx)
}

func (r Record) agreesWith(request Request) error {
	if request.Class != r.Class() || cmp.Or(request.Node, r.Node) != r.Node || cmp.Or(request.Image, r.Image) != r.Image ||
		!request.Size.IsZero() && !request.Size.Equal(*r.Size()) || request.Privileged && !r.Privileged {
		return refuse("claim %s is already being adopted with --class=%s --to=%s --size=%s --image=%s --privileged=%t: finish that, or undo it with --cancel",
			r.Claim.Name, r.Class(), r.Node, r.Size(), r.Image, r.Privileged)
	}
	return nil
}

// facts is what a plan is made from. The claim, its volume and the class are nil if they do not exist.
type facts struct {
	claim    *corev1.PersistentVolumeClaim
	old      *corev1.PersistentVolume
	class    *storagev1.StorageClass
	pods     []*corev1.Pod
	nodes    []*corev1.Node
	storages map[string]*v1alpha1.NodeStorage
	volumes  []*v1alpha1.Volume
}

func look(ctx context.Context, client *kube.Client, request Request) (f facts, _ error) {
	var errs [7]error
	f.claim, errs[0] = client.Claims.In(request.Namespace).Find(ctx, request.Claim)
	if f.claim != nil && f.claim.Spec.VolumeName != "" {
		f.old, errs[1] = client.PersistentVolumes.Find(ctx, f.claim.Spec.VolumeName)
	}
	f.class, errs[2] = client.Classes.Find(ctx, request.Class)
	f.pods, errs[3] = client.Pods.In(request.Namespace).List(ctx)
	f.nodes, errs[4] = client.Nodes.List(ctx)
	f.storages, errs[5] = client.NodeStorages.Map(ctx)
	f.volumes, errs[6] = client.Volumes.List(ctx)
	return f, cmp.Or(errs[:]...)
}

func (f facts) plan(request Request) (Record, error) {
	if err := cmp.Or(f.checkClaim(request), f.checkClass(request)); err != nil {
		return Record{}, err
	}
	size, err := f.size(request.Size)
	if err != nil {
		return Record{}, err
	}
	claim := successor(f.claim, f.class.Name, size)
	demand, err := placement.FromClaim(claim, f.class, nil)
	if err != nil {
		return Record{}, err
	}
	node, err := f.choose(request.Node, demand)
	return Record{
		Claim: claim, OldClaim: f.claim.UID, OldVolume: f.old.Name, Node: node, Image: request.Image, Privileged: request.Privileged,
		OldPolicy: f.old.Spec.PersistentVolumeReclaimPolicy, NewPolicy: ptr.Deref(f.class.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete),
	}, err
}

func (f facts) checkClaim(request Request) error {
	name := request.Claim
	switch {
	case f.claim == nil:
		return fmt.Errorf("namespace %s has no claim %q", request.Namespace, name)
	case f.old == nil || !bound(f.claim, f.old):
		return fmt.Errorf("claim %s is not bound to a volume, so there is nothing to copy", name)
	case inspect.Handle(f.old) != "":
		return fmt.Errorf("claim %s is already berth's", name)
	case f.claim.DeletionTimestamp != nil || f.old.DeletionTimestamp != nil:
		return fmt.Errorf("claim %s or its PersistentVolume is being deleted", name)
	case f.old.Annotations[recordAnnotation] != "":
		return fmt.Errorf("claim %s is a temporary claim of another adoption", name)
	case slices.ContainsFunc(f.claim.OwnerReferences, func(owner metav1.OwnerReference) bool { return owner.Kind == "Pod" }):
		return fmt.Errorf("claim %s belongs to a pod, and is deleted with it", name)
	}
	if names := users(f.pods, name); len(names) > 0 {
		return fmt.Errorf("claim %s is used by pod %s: scale its workload to zero, and delete the pods that have finished", name, units.List(names, 3))
	}
	for _, finalizer := range f.claim.Finalizers {
		if finalizer != claimProtection {
			return fmt.Errorf("claim %s has the finalizer %s, which would keep it from being replaced", name, finalizer)
		}
	}
	return nil
}

func (f facts) checkClass(request Request) error {
	switch {
	case f.class == nil:
		return fmt.Errorf("there is no StorageClass %q", request.Class)
	case f.class.Provisioner != v1alpha1.CSIDriverName:
		return fmt.Errorf("StorageClass %s is not berth's: its provisioner is %s", f.class.Name, f.class.Provisioner)
	case ptr.Deref(f.class.VolumeBindingMode, "") != storagev1.VolumeBindingWaitForFirstConsumer:
		// The temporary claim could otherwise be given a volume that exists, with someone's data in it.
		return fmt.Errorf("StorageClass %s needs the volumeBindingMode WaitForFirstConsumer", f.class.Name)
	}
	for key, value := range f.class.Parameters {
		if strings.Contains(value, "${pvc.name}") {
			return fmt.Errorf("StorageClass %s has ${pvc.name} in %s, and the volume is made under a temporary name: use a class that names the Secret another way", f.class.Name, key)
		}
	}
	return nil
}

// users returns the names of the pods that name a claim.
func users(pods []*corev1.Pod, claim string) (names []string) {
	for _, pod := range pods {
		if slices.Contains(podspec.ClaimNames(pod), claim) {
			names = append(names, pod.Name)
		}
	}
	return names
}

// size returns what the new claim requests: by default, enough for as much data as the old volume could hold.
func (f facts) size(asked resource.Quantity) (resource.Quantity, error) {
	least := placement.Quantity(*f.claim.Spec.Resources.Requests.Storage())
	enough := max(least, placement.Quantity(*f.old.Spec.Capacity.Storage()))
	block := ptr.Deref(f.claim.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock
	demand, err := placement.FromParameters(f.class.Parameters, block, "")
	if err != nil {
		return asked, fmt.Errorf("StorageClass %s: %w", f.class.Name, err)
	}
	if demand.Encrypted {
		enough += placement.LUKSHeaderBytes
	}
	if block {
		least = enough
	}
	if asked.IsZero() {
		return *resource.NewQuantity(enough, resource.BinarySI), nil
	}
	if placement.Quantity(asked) < least {
		return asked, fmt.Errorf("--size must be at least %s for claim %s", units.Exact(least), f.claim.Name)
	}
	return asked, nil
}

// choose returns the emptiest node that reaches the old volume and has room for the new one.
func (f facts) choose(asked string, demand placement.Demand) (string, error) {
	nodes, err := f.candidates(asked)
	if err != nil {
		return "", err
	}
	best, score, misses := "", -1, []string(nil)
	for _, node := range nodes {
		plan, err := f.fit(node, demand)
		// The workload must run wherever its volume is made, and may not tolerate what the copy does.
		if len(nodes) > 1 && (node.Spec.Unschedulable || slices.ContainsFunc(node.Spec.Taints, repels)) {
			err = errors.New("it is cordoned or tainted, so only --to chooses it")
		}
		if err != nil {
			misses = append(misses, node.Name+": "+err.Error())
		} else if plan.Score > score {
			best, score = node.Name, plan.Score
		}
	}
	if best == "" {
		return "", fmt.Errorf("no node that reaches the old volume has room for %s of class %s: %s", units.Bytes(demand.Size()), f.class.Name, units.List(misses, 3))
	}
	return best, nil
}

func repels(taint corev1.Taint) bool { return taint.Effect != corev1.TaintEffectPreferNoSchedule }

func (f facts) candidates(asked string) ([]*corev1.Node, error) {
	nodes := slices.DeleteFunc(slices.Clone(f.nodes), func(node *corev1.Node) bool { return asked != "" && node.Name != asked })
	if len(nodes) == 0 && asked != "" {
		return nil, fmt.Errorf("there is no node %q", asked)
	}
	nodes = slices.DeleteFunc(nodes, func(node *corev1.Node) bool { return volume.CheckNodeAffinity(f.old, node.Labels) != nil })
	switch {
	case len(nodes) == 0:
		return nil, fmt.Errorf("PersistentVolume %s cannot be mounted on %s, and one pod must mount both volumes", f.old.Name, cmp.Or(asked, "any node"))
	case len(nodes) > 1 && (f.old.Spec.HostPath != nil || f.old.Spec.Local != nil):
		return nil, fmt.Errorf("PersistentVolume %s is a path that means something else on each node: say with --to which node has the data", f.old.Name)
	}
	return nodes, nil
}

func (f facts) fit(node *corev1.Node, demand placement.Demand) (placement.Plan, error) {
	id := nodecapacity.NodeID(node)
	if silence := nodecapacity.Silence(f.storages[id]); silence != "" {
		return placement.Plan{}, errors.New(silence)
	}
	if terms := f.class.AllowedTopologies; len(terms) > 0 && !slices.ContainsFunc(terms, func(term corev1.TopologySelectorTerm) bool {
		return !slices.ContainsFunc(term.MatchLabelExpressions, func(e corev1.TopologySelectorLabelRequirement) bool {
			return !slices.Contains(e.Values, node.Labels[e.Key])
		})
	}) {
		return placement.Plan{}, errors.New("the class's allowedTopologies rule it out")
	}
	volumes := slices.DeleteFunc(slices.Clone(f.volumes), func(v *v1alpha1.Volume) bool { return v.Spec.Node != id })
	return placement.Fit(nodecapacity.Capacity(f.storages[id], volumes), placement.Request{Claims: []placement.Demand{demand}})
}

// installedImage returns the controller's image. It starts from an object that only an
// administrator can make, since a tenant who could name the image would be handed the data.
func installedImage(ctx context.Context, client *kube.Client) (string, error) {
	get := func(into any, path ...string) error {
		result := client.Pods.REST().Get().AbsPath(path...).SetHeader("Accept", "application/json").Do(ctx)
		text, _ := result.Raw() // Error has the server's own words.
		return cmp.Or(result.Error(), json.Unmarshal(text, into))
	}
	var binding rbacv1.ClusterRoleBinding
	if err := get(&binding, "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", controllerName); err != nil {
		return "", err
	}
	i := slices.IndexFunc(binding.Subjects, func(s rbacv1.Subject) bool { return s.Kind == rbacv1.ServiceAccountKind && s.Name == controllerName })
	if i < 0 {
		return "", fmt.Errorf("ClusterRoleBinding %s does not name the controller's account", controllerName)
	}
	var deployment appsv1.Deployment
	if err := get(&deployment, "/apis/apps/v1/namespaces", binding.Subjects[i].Namespace, "deployments", controllerName); err != nil {
		return "", err
	}
	for _, container := range deployment.Spec.Template.Spec.Containers {
		if container.Name == "controller" {
			return container.Image, nil
		}
	}
	return "", fmt.Errorf("the Deployment %s has no container named controller", controllerName)
}

// rehearse has the server judge each object that will be made, so that a policy refuses it now and not halfway.
func (a *Adoption) rehearse(ctx context.Context) error {
	final := a.Claim.DeepCopy()
	final.Name = a.podName() // Its own name is still taken.
	for _, try := range []struct {
		what, resource string
		object         any
	}{
		{"the old volume's temporary claim", "persistentvolumeclaims", a.sourceClaim(a.old)},
		{"the new volume's temporary claim", "persistentvolumeclaims", a.targetClaim()},
		{"the new claim", "persistentvolumeclaims", final},
		{"the pod that copies", "pods", a.pod("")},
	} {
		request := a.client.Pods.REST().Post().Namespace(a.Claim.Namespace).Resource(try.resource).Param("dryRun", metav1.DryRunAll)
		if err := request.Body(try.object).Do(ctx).Error(); err != nil {
			return refuse("%s cannot be made: %w", try.what, err)
		}
	}
	return nil
}

package moveplan

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/component-helpers/storage/volume"
	"k8s.io/klog/v2"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/allocatable"
	"berth.io/berth/internal/model/podspec"
)

// seat is a pod, and the node that it is on or is moving to.
type seat struct {
	pod  *corev1.Pod
	node *corev1.Node
}

// checkPods says why a scheduler would not put the party's pods on a node, by the rules that it must obey.
func (p *party) checkPods(id string) error {
	node := p.Node(id)
	if node == nil {
		return errors.New("it has no Node")
	}
	// Whoever has cordoned a node wants nothing new on it, but may still tidy its disks.
	if p.away && node.Spec.Unschedulable {
		return errors.New("it is cordoned")
	}
	seats := p.seats()
	for _, pod := range p.pods {
		if pod.DeletionTimestamp != nil || metav1.GetControllerOf(pod) == nil && pod.Spec.NodeName != "" {
			continue // It does not come back.
		}
		for _, check := range []func(seat, []seat) error{checkNode, p.checkOtherVolumes, p.checkResources, checkPorts, checkNeighbours, p.checkSpread} {
			if err := check(seat{pod, node}, seats); err != nil {
				return fmt.Errorf("pod %s/%s could not run there: %w", pod.Namespace, pod.Name, err)
			}
		}
		seats = append(seats, seat{pod, node})
	}
	return nil
}

// seats returns where all other pods are, or will be once their moves have ended.
func (p *party) seats() (seats []seat) {
	bound := map[v1alpha1.MovingPod]*corev1.Node{}
	for _, move := range p.Moves {
		for _, pod := range move.Status.Pods {
			if move.Status.Outcome == "" && move.UID != p.move.UID {
				bound[pod] = p.Node(move.Status.Node)
			}
		}
	}
	for _, pod := range p.Pods {
		node, moving := bound[v1alpha1.MovingPod{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID}]
		if !moving {
			node = p.Nodes[pod.Spec.NodeName]
		}
		if node != nil && Active(pod) && pod.DeletionTimestamp == nil && !slices.Contains(p.pods, pod) {
			seats = append(seats, seat{pod, node})
		}
	}
	return seats
}

func checkNode(s seat, _ []seat) error {
	// A scheduler sets the field through a subresource, which leaves no manager.
	if slices.ContainsFunc(s.pod.ManagedFields, func(m metav1.ManagedFieldsEntry) bool {
		return m.FieldsV1 != nil && bytes.Contains(m.FieldsV1.GetRawBytes(), []byte(`"f:nodeName"`))
	}) {
		if s.pod.Spec.NodeName != s.node.Name {
			return fmt.Errorf("its template names the node %q", s.pod.Spec.NodeName)
		}
		return nil
	}
	if matches, _ := nodeaffinity.GetRequiredNodeAffinity(s.pod).Match(s.node); !matches { // A malformed term matches nothing.
		return errors.New("its node selector or node affinity does not match")
	}
	taints := s.node.Spec.Taints
	if s.node.Spec.Unschedulable {
		taints = append(slices.Clip(taints), corev1.Taint{Key: corev1.TaintNodeUnschedulable, Effect: corev1.TaintEffectNoSchedule})
	}
	for _, taint := range taints {
		if taint.Effect != corev1.TaintEffectPreferNoSchedule &&
			!slices.ContainsFunc(s.pod.Spec.Tolerations, func(t corev1.Toleration) bool { return t.ToleratesTaint(klog.Logger{}, &taint, true) }) {
			return fmt.Errorf("it does not tolerate the taint %s", taint.ToString())
		}
	}
	return nil
}

// checkOtherVolumes looks at the pod's claims that do not move.
func (p *party) checkOtherVolumes(s seat, _ []seat) error {
	for _, name := range podspec.ClaimNames(s.pod) {
		claim := p.Claims[s.pod.Namespace+"/"+name]
		if claim == nil || Ephemeral(claim) || slices.Contains(p.volumes, p.volumeOf(claim)) {
			continue
		}
		if pv := p.Persistent[claim.Spec.VolumeName]; pv != nil && volume.CheckNodeAffinity(pv, s.node.Labels) != nil {
			return fmt.Errorf("its claim %s cannot be reached from there, and does not move", name)
		}
	}
	return nil
}

func (p *party) checkResources(s seat, others []seat) error {
	capacity, requests := allocatable.NewCapacity(s.node.Status.Allocatable), allocatable.Requests(s.pod)
	for _, other := range others {
		if other.node == s.node {
			capacity.Take(allocatable.Requests(other.pod))
		}
	}
	if shortage := capacity.Lacks(requests); shortage != nil {
		return shortage
	}
	// A resource that its own node does not list either is served by DRA.
	for _, name := range slices.Sorted(maps.Keys(requests)) {
		if own, wanted := p.Nodes[s.pod.Spec.NodeName], requests[name]; own != nil && wanted.Sign() > 0 && lists(own, name) && !lists(s.node, name) {
			return fmt.Errorf("the node has no %s", name)
		}
	}
	return nil
}

func lists(node *corev1.Node, name corev1.ResourceName) bool {
	_, listed := node.Status.Allocatable[name]
	return listed
}

func checkPorts(s seat, others []seat) error {
	anywhere := func(p corev1.ContainerPort) bool { return p.HostIP == "" || p.HostIP == "0.0.0.0" }
	for _, port := range hostPorts(s.pod) {
		for _, other := range others {
			if other.node == s.node && slices.ContainsFunc(hostPorts(other.pod), func(theirs corev1.ContainerPort) bool {
				return theirs.HostPort == port.HostPort && theirs.Protocol == port.Protocol && (theirs.HostIP == port.HostIP || anywhere(theirs) || anywhere(port))
			}) {
				return fmt.Errorf("pod %s/%s has its host port %d", other.pod.Namespace, other.pod.Name, port.HostPort)
			}
		}
	}
	return nil
}

func hostPorts(pod *corev1.Pod) (ports []corev1.ContainerPort) {
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		ports = append(ports, c.Ports...)
	}
	return slices.DeleteFunc(ports, func(p corev1.ContainerPort) bool { return p.HostPort == 0 })
}

// checkNeighbours applies the required affinity and anti-affinity between pods.
func checkNeighbours(s seat, others []seat) error {
	for _, other := range others {
		if repels(s, other) || repels(other, s) {
			return fmt.Errorf("an anti-affinity keeps it away from pod %s/%s", other.pod.Namespace, other.pod.Name)
		}
	}
	if s.pod.Spec.Affinity == nil || s.pod.Spec.Affinity.PodAffinity == nil {
		return nil
	}
	for _, term := range s.pod.Spec.Affinity.PodAffinity.RequiredDuringSchedulingIgnoredDuringExecution {
		friends := slices.DeleteFunc(slices.Clone(others), func(other seat) bool { return !selects(term, s.pod, other.pod) })
		pioneer := len(friends) == 0 && selects(term, s.pod, s.pod)
		if !pioneer && !slices.ContainsFunc(friends, func(other seat) bool { return together(term.TopologyKey, s, other) }) {
			return fmt.Errorf("its affinity needs a pod that is in no node with the same %s", term.TopologyKey)
		}
	}
	return nil
}

func repels(s, other seat) bool {
	affinity := s.pod.Spec.Affinity
	return affinity != nil && affinity.PodAntiAffinity != nil &&
		slices.ContainsFunc(affinity.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution, func(term corev1.PodAffinityTerm) bool {
			return together(term.TopologyKey, s, other) && selects(term, s.pod, other.pod)
		})
}

func together(key string, a, b seat) bool {
	value, labelled := a.node.Labels[key]
	theirs, also := b.node.Labels[key]
	return labelled && also && value == theirs
}

// selects takes a namespaceSelector to match every namespace.
func selects(term corev1.PodAffinityTerm, owner, pod *corev1.Pod) bool {
	inScope := term.NamespaceSelector != nil || slices.Contains(term.Namespaces, pod.Namespace) || len(term.Namespaces) == 0 && pod.Namespace == owner.Namespace
	return inScope && matches(term.LabelSelector, pod)
}

func matches(selector *metav1.LabelSelector, pod *corev1.Pod) bool {
	parsed, err := metav1.LabelSelectorAsSelector(selector)
	return err == nil && parsed.Matches(labels.Set(pod.Labels))
}

// checkSpread applies the topology spread constraints that are not only wishes.
func (p *party) checkSpread(s seat, others []seat) error {
	for _, rule := range s.pod.Spec.TopologySpreadConstraints {
		if rule.WhenUnsatisfiable != corev1.DoNotSchedule {
			continue
		}
		counts := map[string]int32{}
		for _, node := range p.Nodes {
			if domain, labelled := node.Labels[rule.TopologyKey]; labelled && counted(rule, seat{s.pod, node}) {
				counts[domain] += 0
			}
		}
		for _, other := range others {
			domain := other.node.Labels[rule.TopologyKey]
			if _, known := counts[domain]; known && other.pod.Namespace == s.pod.Namespace && matches(rule.LabelSelector, other.pod) {
				counts[domain]++
			}
		}
		there, eligible := counts[s.node.Labels[rule.TopologyKey]]
		if !eligible {
			return fmt.Errorf("it is spread by %s, which the node lacks", rule.TopologyKey)
		}
		least := slices.Min(slices.Collect(maps.Values(counts)))
		if rule.MinDomains != nil && len(counts) < int(*rule.MinDomains) {
			least = 0
		}
		if matches(rule.LabelSelector, s.pod) {
			there++
		}
		if there-least > rule.MaxSkew {
			return fmt.Errorf("its spread by %s would be too uneven", rule.TopologyKey)
		}
	}
	return nil
}

// counted says whether a node's domain counts for a constraint.
func counted(rule corev1.TopologySpreadConstraint, s seat) bool {
	if rule.NodeTaintsPolicy != nil && *rule.NodeTaintsPolicy == corev1.NodeInclusionPolicyHonor {
		return checkNode(s, nil) == nil
	}
	selected, _ := nodeaffinity.GetRequiredNodeAffinity(s.pod).Match(s.node) // A malformed term matches nothing.
	return selected || rule.NodeAffinityPolicy != nil && *rule.NodeAffinityPolicy == corev1.NodeInclusionPolicyIgnore
}

package backup

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/model/schedule"
)

const (
	// RetryPause is how long after a failure a scheduled backup, or a removal, is tried again.
	RetryPause = 15 * time.Minute
	// keptFailures is how many of a claim's failed Backups stay to be looked at.
	keptFailures = 3
	// clockSlack is how far ahead of ours another clock may be.
	clockSlack = 5 * time.Minute
)

// ID returns the name of a backup, or of any other order, that follows from its parts.
func ID(parts ...string) string {
	return fmt.Sprintf("%.8x", sha256.Sum256([]byte(strings.Join(parts, "/"))))
}

// New returns a Backup that asks for a claim to be backed up now. The policy may be empty.
func New(namespace, claim, policy string, now time.Time) *v1alpha1.Backup {
	const longestStem = 253 - len("-20060102-150405")
	name := strings.TrimRight(claim[:min(len(claim), longestStem)], ".-") + now.UTC().Format("-20060102-150405")
	return Named(namespace, name, v1alpha1.BackupSpec{ClaimName: claim, Policy: policy})
}

// Scheduled is New for a policy's schedule.
func Scheduled(namespace, claim, policy string, now time.Time) *v1alpha1.Backup {
	b := New(namespace, claim, policy, now)
	b.Annotations = map[string]string{v1alpha1.ScheduledAnnotation: now.UTC().Format(time.RFC3339)}
	return b
}

// Named returns a new Backup.
func Named(namespace, name string, spec v1alpha1.BackupSpec) *v1alpha1.Backup {
	return &v1alpha1.Backup{
		TypeMeta:   metav1.TypeMeta{APIVersion: v1alpha1.GroupVersion.String(), Kind: "Backup"},
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Spec: spec,
	}
}

// Choose returns the policy of that name, or with no name the only one that fits.
func Choose(policies []*v1alpha1.BackupPolicy, name, subject string, fits func(*v1alpha1.BackupPolicy) bool) (*v1alpha1.BackupPolicy, error) {
	var names []string
	var chosen *v1alpha1.BackupPolicy
	for _, policy := range policies {
		if policy.Name == name && !fits(policy) {
			return nil, fmt.Errorf("BackupPolicy %q is not for %s", name, subject)
		}
		if policy.Name == name || name == "" && fits(policy) {
			names, chosen = append(names, policy.Name), policy
		}
	}
	switch slices.Sort(names); {
	case len(names) == 1:
		return chosen, nil
	case len(names) > 1:
		return nil, fmt.Errorf("the BackupPolicies %s are all for %s; name one", strings.Join(names, ", "), subject)
	case name != "":
		return nil, fmt.Errorf("there is no BackupPolicy %q", name)
	}
	return nil, fmt.Errorf("no BackupPolicy is for %s", subject)
}

// Covers says whether a policy looks in a namespace.
func Covers(policy *v1alpha1.BackupPolicy, namespace string) bool {
	return len(policy.Spec.Claims.Namespaces) == 0 || slices.Contains(policy.Spec.Claims.Namespaces, namespace)
}

// Together returns, sorted, a claim and those that share a pod with it, directly or through others that are wanted.
func Together(claim string, pods []*corev1.Pod, wanted func(claim string) bool) []string {
	names := []string{claim}
	for i := 0; i < len(names); i++ {
		for _, pod := range pods {
			if used := podspec.ClaimNames(pod); !podspec.Ended(pod) && slices.Contains(used, names[i]) {
				for _, other := range used {
					if !slices.Contains(names, other) && wanted(other) {
						names = append(names, other)
					}
				}
			}
		}
	}
	slices.Sort(names)
	return names
}

// Command is a hook in one container.
type Command struct {
	Pod           *corev1.Pod
	Container     string
	Before, After []string
	Timeout       time.Duration
}

// Commands returns what the hooks run in those of the running pods that use any of the claims.
func Commands(hooks []v1alpha1.BackupHook, pods []*corev1.Pod, claims []string) (commands []Command) {
	for _, hook := range hooks {
		selector, err := metav1.LabelSelectorAsSelector(cmp.Or(hook.PodSelector, &metav1.LabelSelector{}))
		for _, pod := range pods {
			if err != nil || pod.Status.Phase != corev1.PodRunning || !selector.Matches(labels.Set(pod.Labels)) {
				continue
			}
			if user := userOf(pod, claims); user != "" {
				commands = append(commands, Command{pod, cmp.Or(hook.Container, user), hook.Before, hook.After, time.Duration(cmp.Or(hook.TimeoutSeconds, 60)) * time.Second})
			}
		}
	}
	return commands
}

// userOf returns the first container that has one of the claims, or else the first of a pod that has.
func userOf(pod *corev1.Pod, claims []string) (name string) {
	for _, c := range slices.Backward(pod.Spec.Containers) {
		for _, v := range pod.Spec.Volumes {
			if v.PersistentVolumeClaim == nil || !slices.Contains(claims, v.PersistentVolumeClaim.ClaimName) {
				continue
			}
			if name = cmp.Or(name, pod.Spec.Containers[0].Name); slices.ContainsFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == v.Name }) ||
				slices.ContainsFunc(c.VolumeDevices, func(d corev1.VolumeDevice) bool { return d.Name == v.Name }) {
				name = c.Name
			}
		}
	}
	return name
}

// History has the Backups that one policy has begun of one claim, the oldest first.
type History []*v1alpha1.Backup

// Series names a History.
type Series struct{ Policy, Namespace, Claim string }

// Histories sorts Backups by their claims.
func Histories(backups []*v1alpha1.Backup) map[Series]History {
	histories := map[Series]History{}
	for _, b := range slices.SortedFunc(slices.Values(backups), ByAge) {
		names := Names(b.Status.Claims)
		if b.Spec.ID != "" {
			continue
		} else if names == nil {
			names = []string{b.Spec.ClaimName}
		}
		for _, name := range names {
			series := Series{cmp.Or(b.Status.Policy, b.Spec.Policy), b.Namespace, name}
			histories[series] = append(histories[series], b)
		}
	}
	return histories
}

// ByAge puts the older of two Backups first.
func ByAge(a, b *v1alpha1.Backup) int {
	return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
}

// Standing is how a claim's backups are doing.
type Standing struct {
	// Last is the moment that its newest good backup shows, and Due when the one after that is or was due. Each may be zero.
	Last, Due time.Time
	// Next is when to begin another, or zero.
	Next time.Time
	// Trouble says why the last one to end has failed, or why an old one cannot be removed.
	Trouble string
}

// Standing needs a policy that is valid, and a claim that it selects. Runs that were missed count as one.
func (h History) Standing(policy *v1alpha1.BackupPolicy, claim *corev1.PersistentVolumeClaim, now time.Time) (s Standing) {
	start := slices.MaxFunc([]time.Time{policy.CreationTimestamp.Time, claim.CreationTimestamp.Time}, time.Time.Compare)
	tried, good := start, start
	var retry time.Time
	var busy bool
	var stuck string
	for _, b := range h {
		// The API server's clock may differ from the one that the schedule goes by.
		began, err := time.Parse(time.RFC3339, b.Annotations[v1alpha1.ScheduledAnnotation])
		if err != nil {
			began = b.CreationTimestamp.Time
		}
		// One from the future was made by a clock that has been set right since, and must not put off the next.
		if busy = busy || !b.Status.Ended(); b.CreationTimestamp.Before(&claim.CreationTimestamp) || began.After(now.Add(clockSlack)) {
			continue
		}
		switch tried = began; b.Status.Phase {
		case v1alpha1.BackupSucceeded:
			good, s.Last, s.Trouble = began, b.Status.Time.Time, ""
		case v1alpha1.BackupFailed:
			s.Trouble = fmt.Sprintf("backup %s has failed: %s", b.Name, b.Status.Message)
			retry = meta.FindStatusCondition(b.Status.Conditions, v1alpha1.ConditionFailed).LastTransitionTime.Add(RetryPause)
		case v1alpha1.BackupExpired:
			if b.Status.Message != "" {
				stuck = fmt.Sprintf("backup %s has expired, and %s", b.Name, b.Status.Message)
			}
		case v1alpha1.BackupPending, v1alpha1.BackupRunning:
		}
	}
	cron, err := cronOf(policy)
	if err == nil && policy.Spec.Schedule != "" && !policy.Spec.Suspend {
		if s.Due, s.Next = cron.Next(good), cron.Next(tried); busy {
			s.Next = time.Time{}
		} else if s.Trouble != "" && retry.Before(s.Next) {
			s.Next = retry
		}
	}
	if s.Trouble = cmp.Or(s.Trouble, stuck); err != nil {
		s.Trouble = err.Error()
	}
	return s
}

// Outdated returns those of a policy's Backups that it no longer keeps, and the failed ones that nobody need see any more.
// Each volume is counted by itself, so a new and empty claim never pushes out the backups of the one that had its name.
func Outdated(policy *v1alpha1.BackupPolicy, backups []*v1alpha1.Backup) (expired, failed []*v1alpha1.Backup) {
	cron, err := cronOf(policy)
	byVolume, failures := map[string][]*v1alpha1.Backup{}, map[Series]int{}
	var good []*v1alpha1.Backup
	for _, b := range slices.Backward(slices.SortedFunc(slices.Values(backups), ByAge)) {
		switch series := (Series{Namespace: b.Namespace, Claim: b.Spec.ClaimName}); {
		case b.Spec.ID != "" || b.Status.Policy != policy.Name:
		case b.Status.Phase == v1alpha1.BackupFailed && !b.Status.HooksDue:
			// One that has failed at the very end is whole in the repository all the same.
			replaced := len(b.Status.Claims) > 0 && !slices.ContainsFunc(b.Status.Claims, func(c v1alpha1.BackupClaim) bool { return byVolume[c.Volume] == nil })
			if failures[series]++; failures[series] > keptFailures && replaced && b.Status.Repository == policy.Spec.Repository {
				good = append(good, b)
			} else if failures[series] > keptFailures {
				failed = append(failed, b)
			}
		case b.Status.Phase == v1alpha1.BackupSucceeded && b.Status.Repository == policy.Spec.Repository && err == nil && !policy.Spec.Suspend:
			good = append(good, b)
			for _, c := range b.Status.Claims {
				byVolume[c.Volume] = append(byVolume[c.Volume], b)
			}
		}
	}
	kept := map[*v1alpha1.Backup]bool{}
	for _, series := range byVolume {
		var moments []time.Time
		for _, b := range series {
			moments = append(moments, b.Status.Time.Time)
		}
		for i, keep := range schedule.Kept(policy.Spec.Keep, cron.Zone, moments) {
			// The first is the last to have begun, whatever its node's clock said.
			kept[series[i]] = kept[series[i]] || keep || i == 0
		}
	}
	return slices.DeleteFunc(good, func(b *v1alpha1.Backup) bool { return kept[b] }), failed
}

// LastBackups returns the moment of each volume's newest backup.
func LastBackups(backups []*v1alpha1.Backup) map[string]time.Time {
	last := map[string]time.Time{}
	for _, b := range backups {
		for _, c := range b.Status.Claims {
			if b.Status.Phase == v1alpha1.BackupSucceeded && b.Status.Time.After(last[c.Volume]) {
				last[c.Volume] = b.Status.Time.UTC()
			}
		}
	}
	return last
}

package adopt

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/verifiedcopy"
	"berth.io/berth/internal/model/podspec"
)

// CopyCommand is the hidden command that the pod runs. Its one argument is for Copy.
const CopyCommand = "copy-adopted"

const (
	container = "copy"
	// mounts has the pod's two volumes, as directories or as devices.
	mounts           = "/mnt/"
	oldName, newName = "old", "new"
	progressPrefix   = "progress: "
)

// receipt is the container's termination message. An exit status alone would not show that the image ran a copy, or to which volume.
type receipt struct {
	Volume string `json:"volume"`
	verifiedcopy.Totals
}

// Copy is the work of the pod, whose new PersistentVolume has that name. It gives log a line of progress now and then.
func Copy(ctx context.Context, volume string, log func(line string)) error {
	info, err := os.Stat(mounts + oldName)
	if err != nil {
		return err
	}
	transfer := verifiedcopy.Device
	if info.IsDir() {
		transfer = verifiedcopy.Tree
	}
	last := time.Now()
	totals, err := transfer(ctx, mounts+oldName, mounts+newName, func(stage verifiedcopy.Stage, bytes int64) {
		if time.Since(last) > 2*time.Second {
			last = time.Now()
			log(fmt.Sprintf("%s%s %s", progressPrefix, stage, units.Bytes(bytes)))
		}
	})
	if err != nil {
		// The log's end would do, but for the progress in it. A kubelet keeps only so much.
		_ = os.WriteFile(corev1.TerminationMessagePathDefault, fmt.Appendf(nil, "%.1000s", err.Error()), 0o644) // The log has it too.
		return err
	}
	text, err := json.Marshal(receipt{volume, totals})
	if err != nil {
		return err
	}
	return os.WriteFile(corev1.TerminationMessagePathDefault, text, 0o644)
}

// pod returns the pod that copies. Unless it is privileged, it meets the baseline Pod Security
// Standard, and lacks MKNOD, which the light kubelet refuses on a node with no cgroups.
func (r Record) pod(volume string) *corev1.Pod {
	c := corev1.Container{
		Name: container, Image: r.Image, ImagePullPolicy: corev1.PullIfNotPresent, Command: []string{"berth", CopyCommand, volume},
		TerminationMessagePolicy: corev1.TerminationMessageFallbackToLogsOnError,
		Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{
			corev1.ResourceCPU: resource.MustParse("100m"), corev1.ResourceMemory: resource.MustParse("128Mi"),
		}},
		SecurityContext: &corev1.SecurityContext{RunAsUser: new(int64(0)), RunAsGroup: new(int64(0)), ReadOnlyRootFilesystem: new(true)},
	}
	if security := c.SecurityContext; r.Privileged {
		security.Privileged = new(true)
	} else {
		security.AllowPrivilegeEscalation = new(false)
		security.Capabilities = &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}, Add: []corev1.Capability{"CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "SETFCAP"}}
	}
	if r.Block() {
		c.VolumeDevices = []corev1.VolumeDevice{{Name: oldName, DevicePath: mounts + oldName}, {Name: newName, DevicePath: mounts + newName}}
	} else {
		c.VolumeMounts = []corev1.VolumeMount{{Name: oldName, MountPath: mounts + oldName, ReadOnly: true}, {Name: newName, MountPath: mounts + newName}}
	}
	claim := func(name string, readOnly bool) corev1.VolumeSource {
		return corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name, ReadOnly: readOnly}}
	}
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: r.Claim.Namespace, Name: r.podName(),
			Labels: map[string]string{"app.kubernetes.io/name": "berth", "app.kubernetes.io/component": "adopt"},
		},
		// It needs no node selector, since the new volume is on its node already.
		Spec: corev1.PodSpec{
			Containers: []corev1.Container{c}, RestartPolicy: corev1.RestartPolicyNever,
			Volumes:     []corev1.Volume{{Name: oldName, VolumeSource: claim(r.sourceName(), true)}, {Name: newName, VolumeSource: claim(r.targetName(), false)}},
			Tolerations: []corev1.Toleration{{Operator: corev1.TolerationOpExists}},

			AutomountServiceAccountToken: new(false), EnableServiceLinks: new(false),
		},
	}
}

// outcome returns what the pod has copied to that volume and verified, or why it has not.
func (r Record) outcome(pod *corev1.Pod, volume string) (none verifiedcopy.Totals, _ error) {
	// The container decides, since a sidecar that was injected would keep the pod running.
	var state corev1.ContainerState
	for _, status := range pod.Status.ContainerStatuses {
		if status.Name == container {
			state = status.State
		}
	}
	switch ended, stalled := state.Terminated, state.Waiting; {
	case ended != nil && ended.ExitCode != 0:
		reason := cmp.Or(strings.TrimSpace(ended.Message), fmt.Sprintf("%s, with exit status %d", ended.Reason, ended.ExitCode))
		reason, _, _ = strings.Cut(reason, "\n")
		if strings.Contains(strings.ToLower(reason), "no space left") {
			reason = "the new volume is too small, so give a larger --size: " + reason
		} else if strings.Contains(reason, "cannot create special file") && !r.Privileged {
			reason = "only --privileged copies a device node: " + reason
		}
		return none, abandon("the copy failed: %s", reason)
	case ended != nil:
		var got receipt
		if json.Unmarshal([]byte(ended.Message), &got) != nil || got.Volume != volume {
			return none, abandon("image %s ended without saying that it had verified a copy in %s", r.Image, volume)
		}
		return got.Totals, nil
	case podspec.Ended(pod) || pod.DeletionTimestamp != nil:
		return none, abandon("pod %s was stopped: %s", pod.Name, cmp.Or(pod.Status.Message, "it was deleted"))
	case stalled != nil && slices.Contains([]string{"ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}, stalled.Reason):
		return none, abandon("node %s cannot get image %s: %s", r.Node, r.Image, stalled.Message)
	case state.Running != nil:
		return none, waitFor("pod %s to copy and compare", pod.Name)
	}
	why := pod.Status.Message
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodScheduled {
			why = cmp.Or(why, condition.Message)
		}
	}
	if state.Waiting != nil {
		why = cmp.Or(why, state.Waiting.Message)
	}
	return none, waitFor("%s", strings.TrimSuffix("pod "+pod.Name+" to start: "+why, ": "))
}

// progress returns the pod's last word on how far it is, if its log can be read.
func (a *Adoption) progress(ctx context.Context, pod *corev1.Pod) (string, bool) {
	line, err := a.client.Pods.REST().Get().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("log").
		Param("container", container).Param("tailLines", "1").SetHeader("Accept", "*/*").Timeout(2 * time.Second).DoRaw(ctx)
	text, found := strings.CutPrefix(strings.TrimSpace(string(line)), progressPrefix)
	return text, found && err == nil
}

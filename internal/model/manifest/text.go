package manifest

import (
	"fmt"
	"iter"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/model/snapshot"
)

const byteOrderMark = "\ufeff"

// decodeText returns a file as UTF-8 with Unix line ends. Only a byte order mark makes it UTF-16.
func decodeText(data []byte) (string, *fault) {
	if len(data) > maxFileBytes {
		return "", &fault{0, fmt.Sprintf("the file is over %d MiB; split it", maxFileBytes>>20)}
	}
	decoded, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), data) // It marks what it cannot read, and never fails.
	text, line, sound := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(decoded)), 0, utf8.Valid(data)
	for content := range strings.Lines(text) {
		if line++; strings.ContainsRune(content, 0) || !sound && strings.ContainsRune(content, utf8.RuneError) {
			return "", &fault{line, "the line is not UTF-8 text; save the file as UTF-8"}
		}
	}
	return text, nil
}

// part is the text between two document markers. Each is parsed alone, so that
// its size is known beforehand and a fault in one hides none in the next.
type part struct {
	text string
	// line is the file's line on which text begins.
	line int
}

func split(text string) iter.Seq[part] {
	return func(yield func(part) bool) {
		start, startLine, offset, line := 0, 1, 0, 1
		for content := range strings.Lines(text) {
			if rest, ok := cutMarker(content); ok {
				if !yield(part{strings.TrimLeft(text[start:offset], byteOrderMark), startLine}) {
					return
				}
				start, startLine = offset+len(content)-len(rest), line
				if strings.TrimSpace(rest) == "" {
					start, startLine = offset+len(content), line+1
				}
			}
			offset += len(content)
			line++
		}
		yield(part{strings.TrimLeft(text[start:], byteOrderMark), startLine})
	}
}

// cutMarker returns what follows a marker that begins the line. Files joined
// with cat may have a byte order mark before it.
func cutMarker(line string) (rest string, ok bool) {
	line = strings.TrimLeft(line, byteOrderMark)
	if strings.HasPrefix(line, "%YAML 1.") {
		return "", true
	}
	if !strings.HasPrefix(line, "---") && !strings.HasPrefix(line, "...") {
		return "", false
	}
	rest = line[3:]
	return rest, rest == "" || strings.ContainsAny(rest[:1], " \t\n")
}

// forgetCluster removes what a cluster added to an object that was saved from
// it, and returns a notice for each change that the user could observe.
func forgetCluster(object Object) (notices []string) {
	if object.GetUID() != "" || object.GetResourceVersion() != "" {
		switch object := object.(type) {
		case *corev1.Pod:
			notices = forgetNodeAndToken(&object.Spec)
		case *snapshot.VolumeSnapshot:
			notices = keepSnapshot(object)
		case *snapshot.VolumeGroupSnapshot:
			notices = keepGroup(object)
		case *v1alpha1.Backup: // Taken again, its name would come to mean today's data.
			if object.Status.ID != "" {
				object.Spec = v1alpha1.BackupSpec{ID: object.Status.ID, Policy: object.Status.Policy}
			}
		case *appsv1.DaemonSet:
			delete(object.Annotations, appsv1.DeprecatedTemplateGeneration)
		case *batchv1.Job:
			forgetJobSelector(object)
		}
	}
	object.SetUID("")
	object.SetResourceVersion("")
	object.SetGeneration(0)
	object.SetSelfLink("")
	object.SetCreationTimestamp(metav1.Time{})
	object.SetDeletionTimestamp(nil)
	object.SetDeletionGracePeriodSeconds(nil)
	object.SetOwnerReferences(nil)
	object.SetFinalizers(nil)
	// It repeats the whole object, a Secret's values too.
	delete(object.GetAnnotations(), corev1.LastAppliedConfigAnnotation)
	return notices
}

func forgetNodeAndToken(spec *corev1.PodSpec) (notices []string) {
	if spec.NodeName != "" {
		notices = append(notices, fmt.Sprintf("saved from a cluster; it runs here, not on node %q", spec.NodeName))
		spec.NodeName = ""
	}
	i := slices.IndexFunc(spec.Volumes, func(v corev1.Volume) bool {
		return strings.HasPrefix(v.Name, "kube-api-access-") && v.Projected != nil
	})
	if i < 0 {
		return notices
	}
	token := spec.Volumes[i].Name
	spec.Volumes = slices.Delete(spec.Volumes, i, i+1)
	for c := range podspec.Containers(spec, nil) {
		c.VolumeMounts = slices.DeleteFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == token })
	}
	return append(notices, fmt.Sprintf("left out volume %q, the token that the cluster added", token))
}

// keepSnapshot makes a saved VolumeSnapshot ask for the data that it had. Taken
// again, its name would come to mean today's. A cluster names that data by the UID.
func keepSnapshot(s *snapshot.VolumeSnapshot) []string {
	if s.UID == "" || s.Spec.Source.PersistentVolumeClaimName == "" {
		return nil
	}
	s.Spec.Source = snapshot.Source{VolumeSnapshotContentName: "snapshot-" + string(s.UID)}
	return []string{fmt.Sprintf("saved from a cluster; it stands for volume %q, and to take a new snapshot it must lose its uid", s.Spec.Source.VolumeSnapshotContentName)}
}

func forgetJobSelector(job *batchv1.Job) {
	if ptr.Deref(job.Spec.ManualSelector, false) {
		return
	}
	job.Spec.Selector = nil
	for _, label := range []string{batchv1.ControllerUidLabel, batchv1.JobNameLabel, "controller-uid", "job-name"} {
		delete(job.Labels, label)
		delete(job.Spec.Template.Labels, label)
	}
}

package drainhook

import (
	"cmp"
	"fmt"
	"net/http"

	admissionv1 "k8s.io/api/admission/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
)

// answer is what becomes of an eviction. The zero answer lets it through.
type answer struct {
	denial *metav1.Status
	// warnings are printed by kubectl in any case.
	warnings []string
}

func (a answer) response(request types.UID) *admissionv1.AdmissionResponse {
	return &admissionv1.AdmissionResponse{UID: request, Allowed: a.denial == nil, Result: a.denial, Warnings: a.warnings}
}

func warn(format string, args ...any) answer {
	return answer{warnings: []string{fmt.Sprintf(format, args...)}}
}

// retry has kubectl drain print the message, and ask again.
func retry(format string, args ...any) answer {
	return answer{denial: &metav1.Status{Code: http.StatusTooManyRequests, Reason: metav1.StatusReasonTooManyRequests, Message: fmt.Sprintf(format, args...)}}
}

// refuse makes kubectl drain fail with the message.
func refuse(format string, args ...any) answer {
	return answer{denial: &metav1.Status{Code: http.StatusForbidden, Reason: metav1.StatusReasonForbidden, Message: fmt.Sprintf(format, args...)}}
}

// moved tells kubectl drain that the pod which it means is gone, so that it leaves the successor alone.
func moved(move *v1alpha1.VolumeMove) answer {
	text := fmt.Sprintf("%s moved from node %s to node %s", subject(move), move.Status.SourceNode, move.Status.Node)
	return answer{
		denial:   &metav1.Status{Code: http.StatusNotFound, Reason: metav1.StatusReasonNotFound, Message: "the pod was evicted already, and " + text},
		warnings: append([]string{text}, move.Status.Notes...),
	}
}

// underWay says how far a move has come.
func underWay(move *v1alpha1.VolumeMove) answer {
	status := move.Status
	text := "VolumeMove " + move.Name + " is moving " + subject(move)
	switch {
	case status.Outcome == v1alpha1.MoveAborted:
		return retry("VolumeMove %s of %s is being undone: %s", move.Name, subject(move), status.Message)
	case status.Node != "":
		text += " to node " + status.Node
	}
	if status.TotalBytes > 0 {
		text += fmt.Sprintf(", %s of %s", status.Progress, units.Bytes(status.TotalBytes))
	}
	return retry("%s: %s", text, cmp.Or(status.Message, "waiting for the controller to plan it"))
}

func keptOldCopy(move *v1alpha1.VolumeMove) answer {
	return refuse("VolumeMove %s has moved %s to node %s, but %s", move.Name, subject(move), move.Status.Node, move.Status.Message)
}

func howToStay(node string) string {
	return fmt.Sprintf("To drain without moving: kubectl annotate node %s %s=%s", node, v1alpha1.OnDrainAnnotation, v1alpha1.OnDrainStay)
}

// subject names the claims of a move.
func subject(move *v1alpha1.VolumeMove) string {
	if claims := claimsOf(move); len(claims) > 0 {
		return describe(claims)
	}
	return "volume " + move.Spec.Volume
}

func describe(claims []string) string {
	const most = 4
	if len(claims) == 1 {
		return "claim " + claims[0]
	}
	return "claims " + units.List(claims, most)
}

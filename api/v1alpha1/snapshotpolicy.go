package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// The names by which manifests and programs refer to scheduled snapshots.
const (
	SnapshotPolicyResource = "snapshotpolicies"
	// SnapshotPolicyLabel names the SnapshotPolicy that has made a VolumeSnapshot. Without it, that is never deleted.
	SnapshotPolicyLabel = "berth.io/snapshot-policy"
	// ScheduledAnnotation is the time on the schedule for which it was made, and ClaimUIDAnnotation tells its claim from a later one of that name.
	ScheduledAnnotation = "berth.io/scheduled-for"
	ClaimUIDAnnotation  = "berth.io/claim-uid"
)

// SnapshotPolicy makes a VolumeSnapshot of each claim that it selects, on a schedule, and
// deletes those of them that it no longer keeps. Deleting the policy deletes no snapshot.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster,categories=berth
// +kubebuilder:metadata:annotations={"helm.sh/resource-policy=keep","argocd.argoproj.io/sync-options=Prune=false,Delete=false"}
// +kubebuilder:subresource:status
// +kubebuilder:validation:XValidation:rule=`size(self.metadata.name) <= 63`,message="a SnapshotPolicy's name has at most 63 characters"
// +kubebuilder:printcolumn:name=Schedule,type=string,JSONPath=`.spec.schedule`
// +kubebuilder:printcolumn:name=Claims,type=integer,JSONPath=`.status.claims`
// +kubebuilder:printcolumn:name=Last,type=date,JSONPath=`.status.lastScheduleTime`
// +kubebuilder:printcolumn:name=State,type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].reason`
// +kubebuilder:printcolumn:name=Message,type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].message`
type SnapshotPolicy struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec   SnapshotPolicySpec   `json:"spec"`
	Status SnapshotPolicyStatus `json:"status,omitzero,omitempty"`
}

// SnapshotPolicySpec says what to snapshot, when, and for how long.
type SnapshotPolicySpec struct {
	// Claims selects the claims. Unset, it is all of berth's.
	Claims ClaimSelector `json:"claims,omitzero,omitempty"`
	// Schedule is five cron fields, or such as @daily.
	//
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=200
	Schedule string `json:"schedule"`
	// TimeZone is that of the schedule, such as Europe/Paris. The default is UTC.
	//
	// +kubebuilder:validation:MaxLength=64
	TimeZone string `json:"timeZone,omitempty"`
	// VolumeSnapshotClassName is given to each VolumeSnapshot. Unset, a cluster uses its default class.
	//
	// +kubebuilder:validation:MaxLength=253
	VolumeSnapshotClassName string `json:"volumeSnapshotClassName,omitempty"`
	// Keep says which of each claim's snapshots stay. Unset, all do.
	Keep Retention `json:"keep,omitzero,omitempty"`
	// Suspend keeps it from taking or deleting any snapshot.
	Suspend bool `json:"suspend,omitempty"`
}

// SnapshotPolicyStatus is what has been done.
type SnapshotPolicyStatus struct {
	// LastScheduleTime is the latest time on the schedule that has been dealt with.
	LastScheduleTime *metav1.Time `json:"lastScheduleTime,omitempty"`
	// Claims counts those that it selects.
	Claims int32 `json:"claims,omitempty"`
	// Conditions holds Ready, which is false if the policy is invalid or selects nothing, or a claim's latest snapshot has failed or is late.
	//
	// +listType=map
	// +listMapKey=type
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// SnapshotPolicyList is a list of SnapshotPolicies.
//
// +kubebuilder:object:root=true
type SnapshotPolicyList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []SnapshotPolicy `json:"items"`
}

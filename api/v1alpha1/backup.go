package v1alpha1

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// The names by which manifests and programs refer to backups.
const (
	BackupPolicyResource = "backuppolicies"
	BackupResource       = "backups"
	// BackupClaimAnnotation, on a claim that is restored from a Backup of several, names the one that it is
	// to be. The default is the one with its own name.
	BackupClaimAnnotation = "berth.io/backup-claim"
	// ReasonRestoreFailed is that of the event on a claim that could not be restored.
	ReasonRestoreFailed = "RestoreFailed"
)

// BackupPolicy says which claims are backed up, where to and when. Deleting it erases no backup.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster,categories=berth
// +kubebuilder:metadata:annotations={"helm.sh/resource-policy=keep","argocd.argoproj.io/sync-options=Prune=false,Delete=false"}
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name=Schedule,type=string,JSONPath=`.spec.schedule`
// +kubebuilder:printcolumn:name=Claims,type=integer,JSONPath=`.status.claims`
// +kubebuilder:printcolumn:name=Ready,type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].status`
// +kubebuilder:printcolumn:name=Repository,type=string,JSONPath=`.spec.repository`,priority=1
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=`.metadata.creationTimestamp`
// +kubebuilder:printcolumn:name=Message,type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].message`
type BackupPolicy struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec   BackupPolicySpec   `json:"spec"`
	Status BackupPolicyStatus `json:"status,omitzero,omitempty"`
}

// BackupPolicySpec is what an administrator asks for.
type BackupPolicySpec struct {
	// Claims selects the claims. Unset, it selects all.
	Claims ClaimSelector `json:"claims,omitzero,omitempty"`
	// Repository is s3:https://HOST/BUCKET/PATH, sftp://USER@HOST/PATH or a directory's
	// absolute path. Each namespace has a restic repository of its own below it.
	//
	// +kubebuilder:validation:MaxLength=1024
	// +kubebuilder:validation:Pattern=`^(s3:https?://[^@/]+/.+|sftp://[^@/:]+@[^@/]+/.+|/.+)$`
	Repository string `json:"repository"`
	// SecretRef names the Secret that has the password, and the credentials for S3 or SFTP.
	//
	// +kubebuilder:validation:XValidation:rule=`has(self.name) && has(self.__namespace__)`,message="set both name and namespace"
	SecretRef corev1.SecretReference `json:"secretRef"`
	// Schedule is as in a CronJob. Unset, backups are taken only when they are asked for.
	//
	// +kubebuilder:validation:MaxLength=256
	Schedule string `json:"schedule,omitempty"`
	// TimeZone is that of Schedule and Keep. The default is UTC.
	//
	// +kubebuilder:validation:MaxLength=256
	TimeZone string `json:"timeZone,omitempty"`
	// Suspend stops the schedule, and the removal of old backups.
	Suspend bool `json:"suspend,omitempty"`
	// Keep says which of each volume's backups are kept. The default is all.
	Keep Retention `json:"keep,omitzero,omitempty"`
	// SnapshotPool is the Pool for the snapshot that a backup is read from. The default is the volume's own, which cannot be a whole disk's.
	//
	// +kubebuilder:validation:MaxLength=63
	SnapshotPool string `json:"snapshotPool,omitempty"`
	// Hooks are commands to run in the claims' pods. Only someone who may exec in those can write a policy that has any.
	//
	// +kubebuilder:validation:MaxItems=16
	Hooks []BackupHook `json:"hooks,omitempty"`
}

// BackupHook runs commands in a running pod, around the moment that its backup shows.
type BackupHook struct {
	// PodSelector limits it to matching pods. Unset, it runs in each that uses one of the claims.
	PodSelector *metav1.LabelSelector `json:"podSelector,omitempty"`
	// Container defaults to the first that has one of the claims.
	//
	// +kubebuilder:validation:MaxLength=63
	Container string `json:"container,omitempty"`
	// Before is a program and its arguments. If it fails, no backup is taken.
	//
	// +kubebuilder:validation:MaxItems=256
	Before []string `json:"before,omitempty"`
	// After runs once the moment is captured, or has failed to be. If it fails, so does the Backup.
	//
	// +kubebuilder:validation:MaxItems=256
	After []string `json:"after,omitempty"`
	// TimeoutSeconds is how long each command may take. The default is 60.
	//
	// +kubebuilder:validation:Minimum=0
	// +kubebuilder:validation:Maximum=3600
	TimeoutSeconds int32 `json:"timeoutSeconds,omitempty"`
}

// BackupPolicyStatus says whether a policy can be carried out.
type BackupPolicyStatus struct {
	// Claims is how many it selects.
	//
	// +optional
	Claims int32 `json:"claims"`
	// Conditions holds Ready, which says whether the spec and the Secret are sound. Only a backup reaches the repository.
	//
	// +listType=map
	// +listMapKey=type
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// Backup is one backup of a pod's claims. A claim restores from it by naming it in
// its dataSourceRef. Deleting the object cancels one that is under way, and erases none.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:categories=berth,shortName=bbackup
// +kubebuilder:metadata:annotations={"helm.sh/resource-policy=keep","argocd.argoproj.io/sync-options=Prune=false,Delete=false"}
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name=Claim,type=string,JSONPath=`.spec.claimName`
// +kubebuilder:printcolumn:name=Policy,type=string,JSONPath=`.status.policy`
// +kubebuilder:printcolumn:name=Phase,type=string,JSONPath=`.status.phase`
// +kubebuilder:printcolumn:name=Taken,type=date,JSONPath=`.status.time`
// +kubebuilder:printcolumn:name=ID,type=string,JSONPath=`.status.id`,priority=1
// +kubebuilder:printcolumn:name=Message,type=string,JSONPath=`.status.message`
type Backup struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	// +kubebuilder:validation:XValidation:rule=`self == oldSelf`,message="a Backup cannot change: make another"
	Spec   BackupSpec   `json:"spec"`
	Status BackupStatus `json:"status,omitzero,omitempty"`
}

// BackupSpec asks for a new backup, or names one that the repository has.
//
// +kubebuilder:validation:XValidation:rule=`has(self.claimName) != has(self.id)`,message="set either claimName or id"
type BackupSpec struct {
	// ClaimName is the claim to back up now. Those of its pods' other claims that the policy selects go with it.
	//
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=253
	ClaimName string `json:"claimName,omitempty"`
	// ID is that of a backup in this namespace's repository, as berth backup list shows it.
	//
	// +kubebuilder:validation:Pattern=`^[0-9a-f]{16}$`
	ID string `json:"id,omitempty"`
	// Policy is the BackupPolicy. It may be left out if only one would do.
	//
	// +kubebuilder:validation:MaxLength=253
	Policy string `json:"policy,omitempty"`
}

// BackupPhase is how far a backup has come.
//
// +kubebuilder:validation:Enum=Pending;Running;Succeeded;Failed;Expired
type BackupPhase string

// The phases.
const (
	// BackupPending waits for other backups of its claims or its node.
	BackupPending   BackupPhase = "Pending"
	BackupRunning   BackupPhase = "Running"
	BackupSucceeded BackupPhase = "Succeeded"
	BackupFailed    BackupPhase = "Failed"
	// BackupExpired is no longer kept, and is about to leave the repository.
	BackupExpired BackupPhase = "Expired"
)

// BackupStatus is the record of a backup.
type BackupStatus struct {
	Phase BackupPhase `json:"phase,omitempty"`
	// Message says what it waits for, or why it has failed.
	Message string `json:"message,omitempty"`
	// Policy and Repository say where it is, and ID what it is called there.
	Policy     string `json:"policy,omitempty"`
	Repository string `json:"repository,omitempty"`
	ID         string `json:"id,omitempty"`
	// Time is the moment that it shows.
	Time   *metav1.MicroTime `json:"time,omitempty"`
	Claims []BackupClaim     `json:"claims,omitempty"`
	// Node is the ID of the node that does the work, and AgentKey tells that run of its agent from others.
	Node     string `json:"node,omitempty"`
	AgentKey []byte `json:"agentKey,omitempty"`
	// HooksDue says that the commands after it have yet to run.
	HooksDue bool `json:"hooksDue,omitempty"`
	// Conditions has Complete or Failed, once it has ended.
	//
	// +listType=map
	// +listMapKey=type
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// Ended says whether it has succeeded or failed.
func (s BackupStatus) Ended() bool {
	return s.Phase == BackupSucceeded || s.Phase == BackupFailed || s.Phase == BackupExpired
}

// BackupClaim is one claim of a backup, with all that making it again takes. The repository has it too.
type BackupClaim struct {
	Name        string                              `json:"name"`
	Labels      map[string]string                   `json:"labels,omitempty"`
	Annotations map[string]string                   `json:"annotations,omitempty"`
	AccessModes []corev1.PersistentVolumeAccessMode `json:"accessModes,omitempty"`
	Class       string                              `json:"class,omitempty"`
	Volume      string                              `json:"volume"`
	// RequestBytes is what the claim asked for, and SizeBytes what its volume had.
	RequestBytes int64  `json:"requestBytes,omitempty"`
	SizeBytes    int64  `json:"sizeBytes,omitempty"`
	FSType       string `json:"fsType,omitempty"`
	Encrypted    bool   `json:"encrypted,omitempty"`
	// SectorBytes is that of a raw or encrypted volume, which is stored as its image.
	SectorBytes int32 `json:"sectorBytes,omitempty"`
	// Unused says that no pod had mounted it yet, and Unformatted that it is encrypted and had never been given its key.
	Unused      bool `json:"unused,omitempty"`
	Unformatted bool `json:"unformatted,omitempty"`
	// Snapshot is restic's ID for it.
	Snapshot string `json:"snapshot,omitempty"`
	// UsedBytes is the space that its files take, and AddedBytes what the repository has grown by.
	UsedBytes  int64 `json:"usedBytes,omitempty"`
	AddedBytes int64 `json:"addedBytes,omitempty"`
}

// BackupPolicyList is a list of BackupPolicies.
//
// +kubebuilder:object:root=true
type BackupPolicyList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []BackupPolicy `json:"items"`
}

// BackupList is a list of Backups.
//
// +kubebuilder:object:root=true
type BackupList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []Backup `json:"items"`
}

package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// ClaimSelector matches the bound claims of berth's that satisfy every field that is set. A pod's ephemeral volume never matches.
type ClaimSelector struct {
	// Namespaces are the only ones to look in. Unset, it is all of them.
	//
	// +kubebuilder:validation:MaxItems=1000
	// +kubebuilder:validation:items:MaxLength=63
	Namespaces []string `json:"namespaces,omitempty"`
	// Selector matches the claims' labels. Unset, it matches all.
	Selector *metav1.LabelSelector `json:"selector,omitempty"`
}

// Retention says which of a volume's backups or snapshots to keep. One is kept if any field
// keeps it, and the newest always is. If no field is set, all are kept.
type Retention struct {
	// Last keeps that many of the newest.
	//
	// +kubebuilder:validation:Minimum=0
	Last int32 `json:"last,omitempty"`
	// Hourly keeps the newest of each hour, for that many hours that have one.
	//
	// +kubebuilder:validation:Minimum=0
	Hourly int32 `json:"hourly,omitempty"`
	// Daily does the same for days, in the schedule's time zone.
	//
	// +kubebuilder:validation:Minimum=0
	Daily int32 `json:"daily,omitempty"`
	// Weekly does the same for weeks, which begin on Monday.
	//
	// +kubebuilder:validation:Minimum=0
	Weekly int32 `json:"weekly,omitempty"`
	// Monthly does the same for months.
	//
	// +kubebuilder:validation:Minimum=0
	Monthly int32 `json:"monthly,omitempty"`
	// Yearly does the same for years.
	//
	// +kubebuilder:validation:Minimum=0
	Yearly int32 `json:"yearly,omitempty"`
}

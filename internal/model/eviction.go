package model

// Eviction says what a kubelet keeps free by evicting pods: the lesser of Bytes
// and Percent, of those that are set.
type Eviction struct {
	// Paths lie on the filesystems that it watches.
	Paths   []string `json:"paths,omitempty"`
	Bytes   int64    `json:"bytes,omitempty"`
	Percent float64  `json:"percent,omitempty"`
}

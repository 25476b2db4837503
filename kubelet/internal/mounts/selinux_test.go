package mounts

import "testing"

func TestOnlyAFilesystemWithALabelForEachFileHoldsLabels(t *testing.T) {
	for options, want := range map[string]bool{
		"rw,seclabel,attr2": true,
		"rw,attr2":          false,
		`rw,context="system_u:object_r:container_file_t:s0:c1,c2",seclabel`: false,
		"rw,rootcontext=system_u:object_r:container_file_t:s0,seclabel":     true,
	} {
		if got := holdsLabels(options); got != want {
			t.Errorf("%s: got %t", options, got)
		}
	}
}

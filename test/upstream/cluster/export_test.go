package cluster_test

import "path/filepath"

func aVolumeIsExportedAndImportedOnItsNode(s *scene) {
	s.filePool("64Mi", s.a, s.b)
	s.claim("data", "16Mi", marked(s.a))
	original, file := s.bound("data").write("monday"), filepath.Join(s.TempDir(), "export")
	on := func(n *node, status int, words string, args ...string) {
		s.Helper()
		if out, got := run(n.command(append([]string{"volume"}, args...)...)); got != status || !hasAll(out, words) {
			s.Fatalf("berth volume %q ended with %d, want %d and %q:\n%s", args, got, status, words, out)
		}
	}
	on(s.b, 2, "no data of claim", "export", "data", "-n", s.name, "-f", file)
	on(s.a, 0, "", "export", "data", "-n", s.name, "-f", file)
	on(s.b, 2, "--pool", "import", "-f", file)
	on(s.a, 2, "never overwritten", "import", "--pool", s.name, "--class", s.name, "-f", file)
	original.write("friday")

	// The second has the name of a claim that has its volume on another node.
	on(s.b, 0, "check --repair", "import", "copy", "--pool", s.name, "--class", s.name, "-f", file)
	on(s.b, 0, "check --repair", "import", "--pool", s.name, "--class", s.name, "-f", file)
	s.eventually(func() error {
		s.berth("check", "--repair")
		return s.hasVolumes(3)
	})
	s.wantOutput("check --repair", 0)
	s.claim("copy", "16Mi")
	if copied := s.bound("copy"); copied.node != s.b {
		s.Errorf("the import is on %s", copied.node.name)
	} else {
		copied.wantData("monday")
	}
	s.bound("data").wantData("friday")
	s.check(s.api.Claims.Delete(s.ctx, must(s.api.Claims.In(s.name).Get(s.ctx, "copy"))))
	for _, pv := range must(s.api.PersistentVolumes.List(s.ctx)) {
		if pv.Name != original.persistent.Name && pv.Spec.StorageClassName == s.name {
			s.check(s.api.PersistentVolumes.Patch(s.ctx, pv, map[string]any{"spec": map[string]any{"persistentVolumeReclaimPolicy": "Delete"}}))
		}
	}
}

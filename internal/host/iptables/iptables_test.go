package iptables_test

import (
	"os"
	"path/filepath"
	"testing"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/host/iptables"
	"berth.io/berth/internal/testbed"
)

// standIn replaces both programs. Only the rule "present" exists, and changes returns what would have been changed.
func standIn(t *testing.T, listing string) (changes func() string) {
	dir := t.TempDir()
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	t.Setenv("LISTING", listing)
	t.Setenv("CHANGES", filepath.Join(dir, "changes"))
	for name, script := range map[string]string{
		"iptables":         `case $4 in --check) [ "$6" = present ] ;; --list-rules) echo "$LISTING" ;; *) echo "$3 $4 $5 $6" >>"$CHANGES" ;; esac`,
		"iptables-restore": `[ "$2" = --noflush ] && cat >>"$CHANGES"`,
	} {
		path := filepath.Join(dir, name)
		testbed.Check(t, os.WriteFile(path, []byte("#!/bin/sh\n"+script), 0o700))
		if found, _ := command.Find(name); found != path {
			t.Fatalf("%s would run in place of %s: put TMPDIR where programs can run", found, path)
		}
	}
	return func() string {
		text, _ := os.ReadFile(filepath.Join(dir, "changes")) // It is missing if there were none.
		return string(text)
	}
}

func TestARuleIsAddedOnlyIfAbsentAndDeletedOnlyIfPresent(t *testing.T) {
	changes := standIn(t, "")
	rules := []iptables.Rule{
		{Table: "nat", Chain: "A", Spec: []string{"present"}}, {Table: "nat", Chain: "B", Spec: []string{"last"}},
		{Table: "filter", Chain: "C", Spec: []string{"first"}, First: true},
	}
	testbed.Check(t, iptables.Ensure(t.Context(), rules...), iptables.Remove(t.Context(), rules...))
	testbed.WantEqual(t, "the changes", changes(), "nat --append B last\nfilter --insert C first\nnat --delete A present\n")
}

func TestOnlyAPodsOwnRulesAndChainsAreRemoved(t *testing.T) {
	changes := standIn(t, `-N CNI-1
-A PORTS -p tcp -m comment --comment "id: ours" -j CNI-1
-A PORTS -p udp -m comment --comment "id: ours" -j CNI-1
-A PORTS -m comment --comment "id: ours" -j SHARED
-A PORTS -m comment --comment "id: theirs" -j CNI-2`)
	testbed.Check(t, iptables.RemoveCommented(t.Context(), "nat", "CNI-", []string{"id: nobody"}), iptables.RemoveCommented(t.Context(), "nat", "CNI-", []string{"id: ours"}))
	testbed.WantEqual(t, "the changes", changes(), `*nat
-D PORTS -p tcp -m comment --comment "id: ours" -j CNI-1
-D PORTS -p udp -m comment --comment "id: ours" -j CNI-1
-D PORTS -m comment --comment "id: ours" -j SHARED
-F CNI-1
-X CNI-1
COMMIT
`)
}

package caller

import (
	"os"
	"testing"

	"github.com/moby/sys/mountinfo"

	"berth.io/berth/internal/testbed"
)

func TestOnlyTheKubeletsOwnFileNamesAContainer(t *testing.T) {
	pods := &mountinfo.Info{Major: 8, Minor: 1}
	table := []*mountinfo.Info{
		{Major: 8, Minor: 1, Root: "/kubelet/pods/mine/volumes/kubernetes.io~empty-dir/v/kubelet/pods/other/containers/c/0"},
		{Major: 8, Minor: 1, Root: "/kubelet/pods/mine/volumes/containers/c"},
		{Major: 8, Minor: 2, Root: "/kubelet/pods/other/containers/c/0"},
		{Major: 8, Minor: 1, Root: "/kubelet/pods-2/other/containers/c/0"},
	}
	_, err := findContainer(table, pods, "/kubelet/pods")
	testbed.WantError(t, err, ErrNoContainer.Error())
	for _, root := range []string{"/kubelet/pods/mine/containers/app/7f", "/kubelet/pods/mine/containers/app/7f//deleted"} {
		got, err := findContainer(append(table, &mountinfo.Info{Major: 8, Minor: 1, Root: root}), pods, "/kubelet/pods")
		testbed.Check(t, err)
		testbed.WantEqual(t, root, got, Container{Pod: "mine", Name: "app", Run: "7f"})
	}
}

func TestTheEffectiveCredentialsCount(t *testing.T) {
	process := t.TempDir()
	testbed.Check(t, os.WriteFile(process+"/status", []byte("Name:\tUid: 0 0\nUid:\t1\t2\t3\t4\nGid:\t5\t6\t7\t8\nGroups:\t9 10 \nCapEff:\t00000100a80425fb\n"), 0o600))
	got, err := UserOf(process)
	testbed.Check(t, err)
	testbed.WantEqual(t, "the user", got, User{UID: 2, GID: 6, Groups: []int{9, 10}, Capabilities: 0x100a80425fb})
	testbed.Check(t, os.WriteFile(process+"/status", []byte("Name:\tx\n"), 0o600))
	_, err = UserOf(process)
	testbed.WantError(t, err, "credentials")
}

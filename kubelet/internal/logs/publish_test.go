package logs_test

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet/internal/logs"
)

// newPod returns a pod whose container app has a runtime that is yet to write.
func newPod(t *testing.T, name, uid string) (*metav1.ObjectMeta, logs.Dir, *runtime) {
	dir, r := filepath.Join(t.TempDir(), uid), newRuntime(t)
	r.path = filepath.Join(dir, "app", "0.log")
	return &metav1.ObjectMeta{Namespace: "ns", Name: name, UID: types.UID(uid)}, logs.Dir(dir), r
}

// tree lists all but the directories below root, with the targets of links.
func tree(t *testing.T, root string) string {
	var all []string
	must(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if target, _ := os.Readlink(path); err == nil && !entry.IsDir() {
			all = append(all, strings.TrimSpace(path+" "+target))
		}
		return err
	}))
	return strings.ReplaceAll(strings.Join(all, ", "), root+"/", "")
}

func TestPublishedLogsHaveUpstreamsNamesAndGoWithTheirPodAlone(t *testing.T) {
	root := t.TempDir()
	var dirs []logs.Dir
	for _, uid := range []string{"u", "uu"} {
		pod, dir, r := newPod(t, "web", uid)
		must(t, dir.Publish(root, pod, "app", false))
		r.log(1, "stdout F one")
		r.rotate(1)
		r.log(2, "stdout F two")
		must(t, dir.Link(pod, "app/0.log", "id"+uid))
		r.expect(logs.Options{}, "one\ntwo\n")
		testbed.WantEqual(t, "the containers", dir.Containers(), map[string]string{"app": root + "/pods/ns_web_" + uid + "/app"})
		dirs = append(dirs, dir)
	}
	must(t, dirs[0].Remove())
	const kept = "pods/ns_web_uu/app/0.log, pods/ns_web_uu/app/0.log.1"
	testbed.WantEqual(t, "the other pod's", tree(t, root), "containers/web_ns_app-iduu.log pods/ns_web_uu/app/0.log, "+kept)
	must(t, dirs[1].Unlink("app/0.log"))
	testbed.WantEqual(t, "without its link", tree(t, root), kept)
	must(t, dirs[1].Clear())
	left, _ := files.Names(root + "/pods")
	testbed.WantEqual(t, "the pods that are left", len(left), 0)
}

func TestARunningContainersLogsMoveWithNoLineLost(t *testing.T) {
	root := t.TempDir()
	pod, dir, r := newPod(t, strings.Repeat("long", 63), "u")
	r.log(1, "stdout F before")
	must(t, dir.Publish(root, pod, "app", true))
	must(t, dir.Link(pod, "app/0.log", "id"))
	r.log(2, "stdout F after")
	r.expect(logs.Options{}, "before\nafter\n")
	links, _ := filepath.Glob(root + "/containers/*.log")
	if len(links) != 1 || !strings.HasSuffix(files.Text(links[0]), "after") {
		t.Errorf("a shipper finds %s", tree(t, root))
	}
}

func TestWatchFollowsAPublishedDirectoryThatWasWiped(t *testing.T) {
	root, sizes := t.TempDir(), make(chan int64, 100)
	pod, dir, r := newPod(t, "web", "u")
	must(t, os.Mkdir(string(dir), 0o700))
	testbed.Background(t, func(ctx context.Context) {
		logs.Watch(ctx, string(dir), logs.Rule{Pattern: "*/*.log", Look: func(path string) {
			sizes <- int64(len(files.Text(string(dir), path)))
		}})
	})
	for _, text := range []string{"a", "bb"} {
		must(t, os.RemoveAll(root+"/pods"))
		must(t, dir.Publish(root, pod, "app", false))
		must(t, os.WriteFile(r.path, []byte(text), 0o600))
		for <-sizes != int64(len(text)) {
			continue
		}
	}
}

func TestLogsStayPrivateWhereNothingCanBePublished(t *testing.T) {
	root := filepath.Join(t.TempDir(), "file")
	must(t, os.WriteFile(root, nil, 0o600))
	pod, dir, r := newPod(t, "web", "u")
	testbed.WantError(t, dir.Publish(root, pod, "app", false), "not a directory")
	r.log(1, "stdout F one")
	must(t, dir.Link(pod, "app/0.log", "id"))
	r.expect(logs.Options{}, "one\n")
	testbed.WantEqual(t, "the runtime's directory", dir.Holding("app"), string(dir))
	must(t, dir.Remove())
}

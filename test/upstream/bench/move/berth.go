package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/test/upstream/joined"
)

// volumeBytes leaves room for the filesystem's own blocks.
func volumeBytes(data int64) int64 { return (data + data/16 + 64*units.Mi) / units.Mi * units.Mi }

// move measures a VolumeMove. Its bulk copy counts from the request until the cutover begins.
func (s *stage) move(t *testing.T, bytes int64) outcome {
	w := s.newWorkload(t)
	s.Apply(t, fmt.Sprintf(`---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: %s},
  spec: {storageClassName: files, accessModes: [ReadWriteOnce], resources: {requests: {storage: %d}}}}`, w.name, volumeBytes(bytes)))
	t.Cleanup(func() {
		w.kubectl("delete", "volumemoves,pvc", "--all")
		await(t, glance, func() error {
			volumes, err := s.API.Volumes.List(context.Background())
			if len(volumes) > 0 {
				return errors.New("the volume is still there")
			}
			return err
		})
	})
	w.start(bytes, fmt.Sprintf("persistentVolumeClaim: {claimName: %s}", w.name))
	chill(t, filepath.Join(s.from.Dir, "pool", "*.img"))
	if open := s.copying(t); len(open) > 0 {
		t.Fatalf("before any copy, berth has %q open", open)
	}
	seen := s.watch(t)

	start, tracked := time.Now(), false
	move, err := s.API.Moves.Create(t.Context(), &v1alpha1.VolumeMove{
		ObjectMeta: metav1.ObjectMeta{Name: w.name}, Spec: v1alpha1.VolumeMoveSpec{ClaimNamespace: namespace, ClaimName: w.name, Node: s.to.Name},
	})
	must(t, err)
	await(t, glance, func() error {
		tracked = tracked || slices.ContainsFunc(s.copying(t), isBPF)
		if move, err = s.API.Moves.Get(t.Context(), w.name); err == nil && !move.Status.Ended() {
			return fmt.Errorf("the move is %s: %s", move.Status.Phase, move.Status.Message)
		}
		return err
	})
	whole := time.Since(start)
	if move.Status.Phase != v1alpha1.MoveSucceeded {
		t.Fatalf("the move has failed: %s", move.Status.Message)
	}
	for _, note := range move.Status.Notes {
		fmt.Fprintln(os.Stderr, "note:", note)
	}
	if !tracked {
		t.Fatal("no BPF program was seen to track the volume's writes")
	}

	o, stopped := w.finish(start)
	left := s.copying(t)
	if len(left) > 0 {
		fmt.Fprintf(os.Stderr, "after the move, berth has %q open\n", left)
	}
	seen.print(stopped, o.pause)
	o.bulk, o.whole, o.left = move.Status.CutoverTime.Sub(start), whole, len(left)
	return o
}

func isBPF(target string) bool { return strings.Contains(target, "anon_inode:bpf") }

// copying returns what the nodes have open or mapped that only a copy needs. A BPF program that is not pinned ends with its last descriptor.
func (s *stage) copying(t *testing.T) (open []string) {
	for _, node := range []*joined.Node{s.from, s.to} {
		for _, dir := range []string{"fd", "map_files"} {
			links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/%s/*", node.PID(), dir))
			if len(links) == 0 {
				t.Fatalf("cannot list the %s of berth on %s", dir, node.Name)
			}
			for _, link := range links {
				target, _ := os.Readlink(link) // It may have been closed.
				if isBPF(target) || strings.Contains(target, "perf_event") || strings.HasPrefix(target, "/dev/loop") || strings.Contains(target, ".img") {
					open = append(open, target)
				}
			}
		}
	}
	return open
}

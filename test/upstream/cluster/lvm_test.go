package cluster_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/cluster/nodesync"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/controlplane"
)

// These scenes run the real lvm without device-mapper: volumes have extents, which
// cannot move. The chart's guest test drains a disk under a pod.

// runLVMAgent runs a node's agent in this process, until the scene ends.
func (s *scene) runLVMAgent(n *node) {
	n.stop(s.T)
	config := nodesync.Config{
		Client: must(kube.New(n.identity)), NodeName: n.name, Namespace: installation,
		Agent: agent.Config{
			Root: filepath.Join(n.dir, "root"), KubeletDir: filepath.Join(n.dir, "kubelet"), NoDeviceMapper: true,
			Log: slog.New(slog.NewTextHandler(s.Output(), nil)),
		},
	}
	ctx, stop := context.WithCancel(s.ctx)
	var running sync.WaitGroup
	running.Go(func() {
		if err := nodesync.Run(ctx, config); err != nil {
			s.Error(err)
		}
	})
	s.Cleanup(func() {
		stop()
		running.Wait()
		n.start(s.root)
	})
}

// lvmPool makes the scene's Pool of new disks on node c, each with 24Mi for volumes.
func (s *scene) lvmPool(spec v1alpha1.LVMPool, count int) (disks []*testbed.Disk, ids []string) {
	n := s.c
	s.runLVMAgent(n)
	selector := new(v1alpha1.DiskSelector)
	for range count {
		d := testbed.NewDisk(s.root, diskBytes)
		disks, selector.Paths = append(disks, d), append(selector.Paths, d.Link())
	}
	s.pool(s.name, v1alpha1.PoolSpec{Disks: selector, LVM: &spec}, n)
	for _, d := range disks {
		ids = append(ids, s.awaitMember(n, d))
	}
	return disks, ids
}

// awaitMember returns the ID of a disk once it has joined its volume group.
func (s *scene) awaitMember(n *node, d *testbed.Disk) (id string) {
	s.eventually(func() error {
		status := s.awaitDisk(n, d, "Held")
		if id = status.ID; !strings.Contains(status.Reason, "unallocated") {
			return fmt.Errorf("it has yet to join: %+v", status)
		}
		return nil
	})
	return id
}

func lvmWritesToNoDiskThatTwoNodesSelect(s *scene) {
	s.runLVMAgent(s.b)
	s.runLVMAgent(s.c)
	s.wholePool(s.name+"-empty", s.b, s.c) // Both agents are at work before the race.
	disk := testbed.NewDisk(s.root, diskBytes)
	s.pool(s.name, v1alpha1.PoolSpec{Disks: &v1alpha1.DiskSelector{Paths: []string{disk.Link()}}, LVM: &v1alpha1.LVMPool{}}, s.b, s.c)
	s.awaitDisk(s.b, disk, "SetAside")
	if s.awaitDisk(s.c, disk, "SetAside"); bytes.Count(must(os.ReadFile(disk.File)), []byte{0}) != diskBytes {
		s.Error("the disk was written to")
	}

	pool := must(s.api.Pools.Get(s.ctx, s.name))
	pool.Spec.NodeSelector = selecting([]*node{s.c})
	must(s.api.Pools.Update(s.ctx, pool))
	s.awaitMember(s.c, disk)

	// The node that has the disk keeps it, and check names both.
	pool = must(s.api.Pools.Get(s.ctx, s.name))
	pool.Spec.NodeSelector = selecting([]*node{s.b, s.c})
	must(s.api.Pools.Update(s.ctx, pool))
	s.eventually(func() error {
		if len(s.c.storage(s.T).Spec.Contested) == 0 {
			return errors.New("the disk is not contested")
		}
		return nil
	})
	s.wantOutput("check", 1, "on node node-c it is Held, and node node-b selects or holds it too")
	s.wantOutput("disk drain --node node-c "+disk.Path, 0, "can be pulled")
}

func aDrainIsRefusedCancelledOrFinished(s *scene) {
	disks, ids := s.lvmPool(v1alpha1.LVMPool{}, 2)
	s.claim("data", "16Mi", marked(s.c), raw)
	id := s.bound("data").object().Status.Disk
	disk, other := disks[slices.Index(ids, id)], ids[1-slices.Index(ids, id)]

	// The move never gets under way, so the drain lasts until it is cancelled.
	bin := s.TempDir()
	script := fmt.Sprintf("#!/bin/sh\n[ \"$1\" != pvmove ] && exec %s \"$@\"\n", must(command.Find("lvm")))
	s.check(os.WriteFile(filepath.Join(bin, "lvm"), []byte(script), 0o700))
	s.Setenv("PATH", bin+":"+os.Getenv("PATH"))
	watcher := controlplane.Launch(s, "berth", "disk", "drain", id, "--kubeconfig="+s.kubeconfig)
	s.eventually(func() error {
		if !hasAll(watcher.Log(), "being drained") {
			return fmt.Errorf("the drain prints %q", watcher.Log())
		}
		return nil
	})
	s.awaitDisk(s.c, disk, "Draining")
	s.wantOutput("disk drain "+other, 1, "no space for "+s.name+"/data")
	s.wantOutput("disk drain --cancel --node node-c "+disk.Path, 0, "takes volumes again")
	if status := watcher.Wait(); status != 1 || !hasAll(watcher.Log(), "the drain has stopped") {
		s.Errorf("the drain that was cancelled ended with %d:\n%s", status, watcher.Log())
	}
	watcher = controlplane.Launch(s, "berth", "disk", "drain", id, "--kubeconfig="+s.kubeconfig)
	s.awaitDisk(s.c, disk, "Draining")
	s.wantOutput("jobs cancel "+s.awaitJobs(1, func(j model.Job) bool { return j.Kind == model.JobDrain })[0].ID, 0, "cancelled")
	if status := watcher.Wait(); status != 1 || !hasAll(watcher.Log(), "the drain has stopped") {
		s.Errorf("the drain whose job was cancelled ended with %d:\n%s", status, watcher.Log())
	}
	s.eventually(func() error {
		pools := s.c.storage(s.T).Status.Pools
		if capacity := pools[0].Disks; !slices.Contains(capacity, v1alpha1.FreeDisk{ID: id, Bytes: 8 << 20}) || !slices.Contains(capacity, v1alpha1.FreeDisk{ID: other, Bytes: 24 << 20}) {
			return fmt.Errorf("the space is not as it was: %+v", pools)
		}
		return nil
	})

	s.clear()
	for i, id := range ids {
		s.wantOutput("disk drain "+id, 0, "drained: it can be pulled")
		if s.awaitDisk(s.c, disks[i], "Drained"); bytes.Count(must(os.ReadFile(disks[i].File)), []byte{0}) != diskBytes {
			s.Errorf("%s is not all zeros", id)
		}
	}
	s.wantOutput("disk drain --cancel "+id, 1, "is empty already")
	if left := s.c.storage(s.T).Spec.Drains; len(left) != 1 || !left[0].Cancel {
		s.Errorf("the requests %+v are left, want only the cancellation of the job", left)
	}
}

func aForgottenDiskTakesEachVolumeThatHasAPartOnIt(s *scene) {
	disks, ids := s.lvmPool(v1alpha1.LVMPool{Span: true}, 3)
	s.claim("wide", "48Mi", marked(s.c), raw)
	wide := s.bound("wide")
	s.claim("apart", "8Mi", marked(s.c), raw)
	apart, beneath := s.bound("apart"), wide.object().Status.Disks
	if len(beneath) != 2 || slices.Contains(beneath, apart.object().Status.Disk) {
		s.Fatalf("the volumes are %+v and %+v", wide.object().Status, apart.object().Status)
	}
	id := beneath[1]
	dead := disks[slices.Index(ids, id)]
	dead.Detach(s.T)
	s.awaitDisk(s.c, dead, "Missing")
	s.wantOutput("forget disk --yes "+id, 0, s.name+"/wide 48Mi", "forgotten")
	if wide.awaitPhase(v1alpha1.VolumeSetAside); apart.object().Spec.Forgotten {
		s.Error("a volume on another disk was forgotten too")
	}
	s.wantOutput("disk drain "+id, 0, "can be pulled")
	s.check(s.api.Volumes.Delete(s.ctx, wide.object()))

	s.clear()
	for _, other := range ids {
		if other != id {
			s.wantOutput("disk drain "+other, 0, "can be pulled")
		}
	}
}

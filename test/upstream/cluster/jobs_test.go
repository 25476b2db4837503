package cluster_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/driver/csi"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/jobs"
)

// holdReads makes every read of a volume's image wait until release is called, so its copies last as long as a scene needs.
func (s *scene) holdReads(n *node, handle string) (release func()) {
	// The kernel asks this descriptor about each read, and allows them all once it is closed.
	gate := must(unix.FanotifyInit(unix.FAN_CLASS_CONTENT|unix.FAN_CLOEXEC, unix.O_RDONLY))
	release = sync.OnceFunc(func() { s.check(unix.Close(gate)) })
	s.Cleanup(release)
	image := must(filepath.Glob(filepath.Join(n.dir, s.name, handle+"*.img")))[0]
	s.check(unix.FanotifyMark(gate, unix.FAN_MARK_ADD, unix.FAN_ACCESS_PERM, unix.AT_FDCWD, image))
	return release
}

// awaitJobs waits until the cluster lists that many jobs, and returns them.
func (s *scene) awaitJobs(want int, only func(model.Job) bool) []model.Job {
	s.Helper()
	var list struct{ Items []model.Job }
	s.eventually(func() error {
		out, _ := s.berth("jobs", "-o", "json")
		list.Items = nil
		s.check(json.Unmarshal([]byte(out), &list))
		if list.Items = slices.DeleteFunc(list.Items, func(j model.Job) bool { return !only(j) }); len(list.Items) != want {
			return fmt.Errorf("want %d of these jobs: %s", want, out)
		}
		return nil
	})
	return list.Items
}

func anyJob(model.Job) bool        { return true }
func reading(j model.Job) bool     { return j.State == model.JobRunning && j.TotalBytes > 0 }
func queued(j model.Job) bool      { return j.State == model.JobQueued }
func subjectOf(j model.Job) string { return filepath.Base(j.Subject) }

func (s *scene) volumeOf(claim string) *v1alpha1.Volume {
	return must(s.api.Volumes.Get(s.ctx, "pvc-"+string(must(s.api.Claims.In(s.name).Get(s.ctx, claim)).UID)))
}

func restoresHoldUpNothingAndStayCancelled(s *scene) {
	const restores = jobs.PerKind + 4
	s.a.stop(s.T)
	s.a.start(s.T, "--silence=21s")
	stopSidecars := s.startSnapshots()
	s.filePool("64Mi", s.a)
	s.claim("data", "4Mi", marked(s.a), raw)
	s.bound("data").write("precious")
	s.snapshot("nightly", "data")
	_, content := s.taken("nightly")
	s.wantOutput("jobs", 0, "No jobs are running.")
	release := s.holdReads(s.a, content.Status.SnapshotHandle)
	for i := range restores {
		s.claim(fmt.Sprint("r", i), "4Mi", marked(s.a), raw, copying(placement.SnapshotGroup, "VolumeSnapshot", "nightly"))
	}
	running, waiting := s.awaitJobs(jobs.PerKind, reading), s.awaitJobs(restores-jobs.PerKind, queued)
	s.wantOutput("jobs", 0, running[0].ID+" node-a Restore claim "+s.name+"/"+subjectOf(running[0])+" Running 0% of")
	s.wantOutput("jobs --node node-b", 0, "No jobs are running.")

	lease := func() string { return must(s.api.Leases.In(installation).Get(s.ctx, "agent.node-a")).ResourceVersion }
	before := lease()
	s.claim("other", "4Mi", marked(s.a), raw)
	s.bound("other").write("unhindered").wantData("unhindered")
	s.eventually(func() error {
		if lease() == before {
			return errors.New("the heartbeat has stopped")
		}
		return nil
	})

	s.check(s.api.Claims.Delete(s.ctx, must(s.api.Claims.In(s.name).Get(s.ctx, subjectOf(waiting[0])))))
	s.awaitJobs(len(waiting)-1, queued)
	s.wantOutput("jobs cancel "+waiting[0].ID, 2, "not found")
	s.wantOutput("jobs cancel "+waiting[1].ID, 0, "job "+waiting[1].ID+" cancelled")
	if out, status := run(s.a.command("jobs", "cancel", waiting[2].ID)); status != 0 {
		s.Fatalf("the cancellation on the node ended with %d: %s", status, out)
	}
	cancelled := []*v1alpha1.Volume{s.volumeOf(subjectOf(waiting[1])), s.volumeOf(subjectOf(waiting[2]))}

	// A read that has begun cannot be interrupted, but the stop waits for no more than that.
	s.a.agent.Signal(syscall.SIGTERM)
	s.eventually(func() error {
		if socket.Live(s.ctx, csi.Socket(filepath.Join(s.a.dir, "kubelet"))) {
			return errors.New("the agent is still serving")
		}
		return nil
	})
	release()
	if status := s.a.agent.Wait(); status != 0 {
		s.Fatalf("the agent ended with %d", status)
	}
	s.wantNoImages(s.a, s.volumeOf(subjectOf(waiting[3])).Name+"*")
	s.wantOutput("jobs", 0, subjectOf(running[0])+" Unknown", "agent has stopped")
	s.wantOutput("jobs cancel "+running[0].ID, 1, "is not cancelled", "agent has stopped")

	s.a.start(s.T)
	for _, job := range append(running, waiting[3]) {
		s.bound(subjectOf(job)).wantData("precious")
	}
	for _, v := range cancelled {
		s.awaitEvent(v.Spec.ClaimName, "cancelled", "to try again, delete the claim")
		if now := s.volumeOf(v.Spec.ClaimName); now.UID != v.UID || v.Status.Phase != v1alpha1.VolumeRefused || now.Status.Phase != v1alpha1.VolumeRefused {
			s.Errorf("the cancelled %+v is now %+v", v, now)
		}
		s.wantNoImages(s.a, v.Name+"*")
	}
	s.awaitJobs(0, anyJob)
	s.wantOutput("check", 0, "agree")
	// Kubernetes keeps a VolumeSnapshot while a claim waits for it, and the provisioner's finalizer until its next sweep.
	for _, v := range cancelled {
		s.check(s.api.Claims.Delete(s.ctx, must(s.api.Claims.In(s.name).Get(s.ctx, v.Spec.ClaimName))))
	}
	s.eventually(func() error { return s.hasVolumes(restores) })
	stopSidecars() // They would erase it too.
	lose(s, s.api.Snapshots, must(s.api.Snapshots.In(s.name).Get(s.ctx, "nightly")))
	lose(s, s.api.SnapshotContents, content)
	volume{scene: s, handle: content.Status.SnapshotHandle}.erase()
}

func aSnapshotThatIsCancelledOrInterruptedIsNeverTaken(s *scene) {
	s.startSnapshots()
	s.filePool("16Mi", s.a)
	s.claim("data", "4Mi", marked(s.a), raw)
	release := s.holdReads(s.a, s.bound("data").write("monday").handle)
	s.snapshot("interrupted", "data")
	s.awaitJobs(1, reading)
	// This one waits for its turn at the source.
	s.snapshot("cancelled", "data")
	job := s.awaitJobs(1, func(j model.Job) bool { return strings.HasSuffix(j.Subject, "/cancelled") })[0]
	s.wantOutput("jobs cancel "+job.ID, 0, "cancelled")
	s.a.agent.Kill()
	release()
	s.a.start(s.T)
	for name, why := range map[string]string{"cancelled": "an operator has cancelled", "interrupted": "interrupted before"} {
		s.refused(name, why)
		s.askAgain(name)
		s.deleteSnapshot(name)
	}
	s.wantNoImages(s.a, "snapshot-*")
}

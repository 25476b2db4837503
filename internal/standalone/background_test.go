package standalone

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/snapshot"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/testbed"
)

const placeholder = "a placeholder"

// withSource returns a running node that has the bound claim db.
func withSource(t *testing.T) (n *Node, stop func()) {
	n, stop = runNode(t, t.TempDir())
	check(t, applyText(t, n, immediateClass+claimText("db")))
	return n, stop
}

// holdUp keeps every copy of a kind queued until release is called, by taking all of that kind's turns.
func holdUp(t *testing.T, n *Node, kind model.JobKind) (release func()) {
	held, release := context.WithCancel(context.Background())
	t.Cleanup(release)
	for i := range jobs.PerKind {
		running := make(chan struct{})
		n.agent.Jobs.Start(jobs.Spec{Kind: kind, Key: fmt.Sprint(i), Subject: placeholder, End: func(err error) error { return err }, Run: func(ctx context.Context, _ jobs.Progress) error {
			close(running)
			select {
			case <-held.Done():
			case <-ctx.Done():
			}
			return nil
		}})
		<-running
	}
	return release
}

func awaitJobs(t *testing.T, n *Node, want int) (found []model.Job) {
	t.Helper()
	testbed.Eventually(t, func() error {
		if found = slices.DeleteFunc(n.agent.Jobs.List(), func(j model.Job) bool { return j.Subject == placeholder }); len(found) != want {
			return fmt.Errorf("the jobs are %v, want %d", found, want)
		}
		return nil
	})
	return found
}

// applyAside returns at once, with where the Apply's error will be.
func applyAside(ctx context.Context, t *testing.T, n *Node, text string) <-chan error {
	items, result := parse(t, text), make(chan error, 1)
	go func() {
		_, err := n.Apply(ctx, items)
		result <- err
	}()
	return result
}

func failedCopies(n *Node) error { return errors.Join(FailedCopies(n.store.Snapshot().All())...) }

func awaitPodMessage(t *testing.T, n *Node, name, part string) (pod *corev1.Pod) {
	t.Helper()
	testbed.Eventually(t, func() error {
		if pod, _ = store.Get[*corev1.Pod](n.store.Snapshot(), "default", name); !strings.Contains(pod.Status.Message, part) {
			return fmt.Errorf("pod %s says %q, want %q", name, pod.Status.Message, part)
		}
		return nil
	})
	return pod
}

func TestAnApplyWaitsForItsSnapshotAndHoldsUpNothingElse(t *testing.T) {
	n, _ := withSource(t)
	release := holdUp(t, n, model.JobSnapshot)
	upgrade := snapshotText("s", "db") + podText("upgraded", usingClaim("db"))
	first := applyAside(t.Context(), t, n, upgrade)
	awaitJobs(t, n, 1)
	second := applyAside(t.Context(), t, n, upgrade)

	check(t, applyText(t, n, claimText("other")+claimText("clone", cloneOf("other"))+podText("p", usingClaim("other"))))
	check(t, eraseKeys(t, n, claimKey("clone")))
	wantError(t, eraseKeys(t, n, claimKey("db")), "VolumeSnapshot default/s has yet to make a volume")
	wantError(t, applyText(t, n, snapshotText("s", "other")), "is still being copied")
	wantStored(t, n, keyOf("Pod", "upgraded"), false)
	if found, err := Check(n.Root, n.agent.View().Records()); err != nil || len(found) > 0 {
		t.Errorf("while the snapshot is under way, check finds %v: %v", found, err)
	}
	if len(first)+len(second) > 0 {
		t.Error("an apply returned before its snapshot was taken")
	}

	release()
	check(t, errors.Join(<-first, <-second))
	if s, _ := store.Get[*snapshot.VolumeSnapshot](n.store.Snapshot(), "default", "s"); !s.Status.ReadyToUse {
		t.Errorf("the snapshot's status is %+v", s.Status)
	}
	wantStored(t, n, keyOf("Pod", "upgraded"), true)
	wantVolumes(t, n, "db", "other", "s")
}

func TestFourRestoresHaveTheirJobsAtOnceAndStallNoOtherVolume(t *testing.T) {
	n, _ := withSource(t)
	release, text := holdUp(t, n, model.JobRestore), snapshotText("s", "db")
	for _, name := range []string{"r1", "r2", "r3", "r4"} {
		text += claimText(name, restoreOfS)
	}
	restored := applyAside(t.Context(), t, n, text)
	awaitJobs(t, n, 4)
	check(t, applyText(t, n, snapshotText("later", "db")+claimText("other")+podText("early", usingClaim("r1"))))
	waiting := awaitPodMessage(t, n, "early", "is still being copied")
	if _, obstacle := obstacleOf([]*corev1.Pod{waiting}); obstacle != nil {
		t.Errorf("apply --wait would give up: %v", obstacle)
	}
	release()
	check(t, <-restored)
	wantVolumes(t, n, "db", "later", "other", "r1", "r2", "r3", "r4", "s")
}

func TestCopiesOfCopiesAreMadeInOrderAndACircleFails(t *testing.T) {
	n, _ := withSource(t)
	outcomes, err := n.Apply(t.Context(), parse(t, claimText("b", cloneOf("a"))+claimText("c", cloneOf("a"))+claimText("a", restoreOfS)+snapshotText("s", "db")))
	check(t, err)
	if slices.ContainsFunc(outcomes, func(o routes.Outcome) bool { return o.Done != created }) {
		t.Errorf("the outcomes are %v", outcomes)
	}
	wantError(t, applyText(t, n, claimText("hen", cloneOf("egg"))+claimText("egg", cloneOf("hen"))), "is a copy of itself")
	wantVolumes(t, n, "a", "b", "c", "db", "s")
}

// eachCopy runs a test for a snapshot and a clone, both called c.
func eachCopy(t *testing.T, test func(t *testing.T, kind model.JobKind, text string)) {
	t.Run("snapshot", func(t *testing.T) { test(t, model.JobSnapshot, snapshotText("c", "db")) })
	t.Run("clone", func(t *testing.T) { test(t, model.JobClone, claimText("c", cloneOf("db"))) })
}

func TestDeletingAnUnfinishedCopyCancelsIt(t *testing.T) {
	eachCopy(t, func(t *testing.T, kind model.JobKind, text string) {
		n, _ := withSource(t)
		holdUp(t, n, kind)
		key, applied := manifest.KeyOf(parse(t, text)[0]), applyAside(t.Context(), t, n, text+podText("p"))
		awaitJobs(t, n, 1)
		check(t, eraseKeys(t, n, key, claimKey("db")))
		wantError(t, <-applied, "was deleted before it was made", "no pod")
		awaitJobs(t, n, 0)
		wantStored(t, n, key, false)
		wantStored(t, n, keyOf("Pod", "p"), false)
		wantVolumes(t, n)
	})
}

func TestACancelledCopyStaysCancelledUntilItIsAppliedAgain(t *testing.T) {
	eachCopy(t, func(t *testing.T, kind model.JobKind, text string) {
		for _, restart := range []bool{false, true} {
			n, stop := withSource(t)
			release := holdUp(t, n, kind)
			applied := applyAside(t.Context(), t, n, text)
			check(t, n.agent.Jobs.Cancel(t.Context(), awaitJobs(t, n, 1)[0].ID))
			wantError(t, <-applied, "cancelled", "unless it is applied again")
			if release(); restart {
				stop()
				n, _ = runNode(t, n.Root)
			}
			check(t, applyText(t, n, claimText("db")))
			wantError(t, failedCopies(n), "cancelled", "unless it is applied again")
			wantVolumes(t, n, "db")

			check(t, errors.Join(applyText(t, n, text), failedCopies(n)))
			wantVolumes(t, n, "c", "db")
		}
	})
}

func TestAStopDoesNotWaitForACopyWhichThenHasFailed(t *testing.T) {
	eachCopy(t, func(t *testing.T, kind model.JobKind, text string) {
		n, stop := withSource(t)
		holdUp(t, n, kind)
		applied := applyAside(t.Context(), t, n, text+podText("p"))
		awaitJobs(t, n, 1)
		stop()
		wantError(t, <-applied, "was not made", "berth stopped")

		n, _ = runNode(t, n.Root)
		check(t, applyText(t, n, claimText("db")))
		wantError(t, failedCopies(n), "berth stopped")
		wantStored(t, n, keyOf("Pod", "p"), false)
		wantVolumes(t, n, "db")
	})
}

func TestACopyOutlastsItsCallerAndNothingThatWaitedForItDoes(t *testing.T) {
	n, _ := withSource(t)
	release := holdUp(t, n, model.JobSnapshot)
	ctx, leave := context.WithCancel(t.Context())
	applied := applyAside(ctx, t, n, snapshotText("s", "db")+claimText("r", restoreOfS)+podText("p"))
	awaitJobs(t, n, 1)
	leave()
	wantError(t, <-applied, "VolumeSnapshot default/s is still being copied", "default/r was not made")
	release()
	testbed.Eventually(t, func() error {
		if unmade(n.store.Snapshot().At(keyOf("VolumeSnapshot", "s"))) {
			return errors.New("the snapshot is not ready")
		}
		return nil
	})
	wantStored(t, n, keyOf("Pod", "p"), false)
	wantVolumes(t, n, "db", "s")
}

func TestAClaimGrowsOnlyOnceItHasBeenCopied(t *testing.T) {
	n, _ := withSource(t)
	release := holdUp(t, n, model.JobSnapshot)
	applied := applyAside(t.Context(), t, n, snapshotText("s", "db"))
	awaitJobs(t, n, 1)
	larger := parse(t, strings.Replace(claimText("db"), "1Mi", "2Mi", 1))
	_, err := n.Apply(t.Context(), larger)
	check(t, err)
	wantError(t, n.checkGrown(larger), "grows once it has been copied")
	release()
	check(t, <-applied)
	testbed.Eventually(t, func() error { return n.checkGrown(larger) })
}

func TestAnEphemeralCopyIsMadeInTheBackgroundAndStaysCancelled(t *testing.T) {
	ephemeral := "volumes: [{name: e, ephemeral: {volumeClaimTemplate: {" + claimSpec(cloneOf("db")) + "}}}]"
	n, stop := withSource(t)
	holdUp(t, n, model.JobClone)
	check(t, applyText(t, n, podText("cancelled", ephemeral)))
	check(t, n.agent.Jobs.Cancel(t.Context(), awaitJobs(t, n, 1)[0].ID))
	awaitPodMessage(t, n, "cancelled", "its job was cancelled")

	check(t, applyText(t, n, podText("deleted", ephemeral)))
	awaitJobs(t, n, 1)
	check(t, eraseKeys(t, n, keyOf("Pod", "deleted")))
	awaitJobs(t, n, 0)

	check(t, applyText(t, n, podText("interrupted", ephemeral)))
	awaitJobs(t, n, 1)
	stop()
	n, _ = runNode(t, n.Root)
	testbed.Eventually(t, func() error {
		if claim, _ := store.Get[*corev1.PersistentVolumeClaim](n.store.Snapshot(), "default", "interrupted-e"); claim.Spec.VolumeName == "" {
			return errors.New("the interrupted copy is not made again")
		}
		return nil
	})
	report, err := n.Why(t.Context(), awaitPodMessage(t, n, "cancelled", "cancelled"), n.store.Snapshot())
	check(t, err)
	wantError(t, errors.New(report.Summary), "its job was cancelled", "unless its pod is deleted and made again")
	wantVolumes(t, n, "db", "interrupted-e")
}

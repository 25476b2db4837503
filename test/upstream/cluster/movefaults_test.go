package cluster_test

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/cluster/controller"
)

var exhaustive = flag.Bool("exhaustive", false, "lose the ledger, and kill the API server, at every step of a move and not only at some")

// mover moves a claim that is being written back and forth between two nodes.
type mover struct {
	*tenant
	from, to *node
}

func (s *scene) mover() *mover {
	s.filePool("64Mi", s.a, s.b)
	s.claim("data", "16Mi", marked(s.a))
	s.database(nil, "data")
	return &mover{s.tenant("data", 0), s.a, s.b}
}

// arrive expects the volume at its destination, and turns round.
func (m *mover) arrive() {
	m.Helper()
	m.wantOn(m.to)
	m.tenant, m.from, m.to = m.scene.tenant("data", m.synced), m.to, m.from
}

func aMoveOutlastsAnAgentKilledAtAnyStep(s *scene) {
	m := s.mover()
	for _, step := range []struct {
		point        failpoint.Point
		source, lost bool
	}{
		{point: failpoint.CreateReserved}, {point: failpoint.MoveOpened}, {point: failpoint.MoveWritten, lost: true},
		{point: failpoint.MoveCaughtUp, source: true}, {point: failpoint.MoveSealed, source: true}, {point: failpoint.MoveLabelled, source: true, lost: true},
		{point: failpoint.MoveReceived}, {point: failpoint.MoveSent, source: true},
		{point: failpoint.MoveSwitching, lost: true}, {point: failpoint.MoveSwitched},
		{point: failpoint.MoveSwitching, source: true}, {point: failpoint.MoveSwitched, source: true, lost: true}, {point: failpoint.MoveVerified, source: true},
	} {
		victim := m.to
		if step.source {
			victim = m.from
		}
		s.Logf("%+v", step)
		s.dieAt(victim, step.point)
		move := s.startMove("data", m.to)
		if victim.agent.Wait(); step.lost != *exhaustive {
			s.check(os.Remove(filepath.Join(victim.dir, "root", "storage", "ledger.db")))
		}
		victim.start(s.T)
		s.awaitMove(move, v1alpha1.MoveSucceeded)
		m.arrive()
	}
}

// reviveController starts the leader again, which does not have to wait for its own Lease to run out.
func (s *scene) reviveController(env ...string) {
	s.eventually(func() error {
		lease, err := s.api.Leases.In(installation).Find(s.ctx, controller.LeaseName)
		if lease != nil {
			err = s.api.Leases.Delete(s.ctx, lease)
		}
		return err
	})
	s.leader.controller.Revive(env...)
}

func (s *scene) controllerDiesAt(point failpoint.Point) {
	s.leader.provisioner.Kill()
	s.leader.controller.Kill()
	s.reviveController(failpoint.Variable + "=" + string(point))
}

func (s *scene) restoreController() {
	s.leader.controller.Kill()
	s.reviveController()
	s.leader.provisioner.Revive()
}

func aMoveOutlastsTheControllerKilledAtAnyStep(s *scene) {
	m := s.mover()
	defer s.restoreController()
	for _, point := range []failpoint.Point{
		failpoint.MovePlanned, failpoint.MoveCuttingOver, failpoint.MoveRemembered, failpoint.MoveUnbound, failpoint.MoveRepointed,
		failpoint.MoveEvicted, failpoint.MoveDecided, failpoint.MoveRecorded,
	} {
		s.Log(point)
		s.controllerDiesAt(point)
		move := s.startMove("data", m.to)
		s.leader.controller.Wait()
		if point == failpoint.MoveUnbound {
			s.wantOutput("check --repair", 0)
		}
		if *exhaustive || point == failpoint.MoveDecided {
			s.plane.Server.Kill()
			s.plane.Server.Revive()
		}
		s.reviveController()
		s.awaitMove(move, v1alpha1.MoveSucceeded)
		m.arrive()
	}
}

// lose deletes a move past its finalizer.
func (s *scene) lose(move *v1alpha1.VolumeMove) {
	s.check(s.api.Moves.Patch(s.ctx, move, map[string]any{"metadata": map[string]any{"finalizers": nil}}))
	s.check(s.api.Moves.Delete(s.ctx, move))
}

func aMoveWhoseObjectIsLostIsSettledByItsVolume(s *scene) {
	m := s.mover()
	defer s.restoreController()

	// The Volume names the new node, so that copy is the volume.
	s.controllerDiesAt(failpoint.MoveRecorded)
	move := s.startMove("data", m.to)
	s.leader.controller.Wait()
	s.lose(move)
	s.reviveController()
	s.awaitDatabase(m.to)
	m.arrive()

	// It names the old node still, so the source is unsealed. Only the PersistentVolume is wrong.
	s.controllerDiesAt(failpoint.MoveDecided)
	move = s.startMove("data", m.to)
	s.leader.controller.Wait()
	s.lose(move)
	s.reviveController()
	s.eventually(func() error {
		if v := m.object(); v.Spec.Move != "" {
			return fmt.Errorf("the Volume is %+v", v.Spec)
		}
		return m.onlyIf(m.to, false)
	})
	s.wantOutput("check", 1, "sends pods to node "+m.to.id, "--repair")
	s.wantOutput("check --repair", 0, "on node "+m.from.id)
	m.wantOn(m.from)
}

func anOldCopyOutlastsDoubtAboutTheNewOne(s *scene) {
	m := s.mover()
	s.dieAt(m.from, failpoint.MoveSwitching)
	move := s.startMove("data", m.to)
	m.from.agent.Wait()
	s.eventually(func() error {
		if v := m.object(); v.Spec.Move != "" {
			return fmt.Errorf("the Volume is %+v", v.Spec)
		}
		return nil
	})
	m.to.stop(s.T)
	s.awaitMove(move, v1alpha1.MoveFinishing, "node "+m.to.id, "has stopped")
	s.awaitOrder(m.from, v1alpha1.TransferCommit)
	m.from.start(s.T)
	s.eventually(func() error {
		if left := m.from.storage(s.T).Status.Transfers; len(left) != 1 || left[0].Done != v1alpha1.TransferCommit || left[0].Old == nil {
			return fmt.Errorf("the old node has %+v", left)
		}
		return nil
	})
	m.to.start(s.T)
	s.awaitMove(move, v1alpha1.MoveSucceeded)
	m.arrive()

	// A node that has all the data, and has stopped, is not committed to.
	defer s.restoreController()
	s.controllerDiesAt(failpoint.MoveEvicted)
	move = s.startMove("data", m.to)
	s.leader.controller.Wait()
	s.eventually(func() error {
		if left := m.to.storage(s.T).Status.Transfers; len(left) != 1 || left[0].New == nil || left[0].New.Role != "Received" {
			return fmt.Errorf("the new node has %+v", left)
		}
		return nil
	})
	m.to.stop(s.T)
	s.reviveController()
	s.awaitMove(move, v1alpha1.MoveCuttingOver, "has stopped")
	s.wantOutput("volume move data --cancel -n "+s.name, 0, "is cancelled")
	s.awaitDatabase(m.from)
	m.to.start(s.T)
	m.wantOn(m.from)
}

func (s *scene) awaitOrder(n *node, step v1alpha1.TransferStep) {
	s.Helper()
	s.eventually(func() error {
		if orders := n.storage(s.T).Spec.Transfers; len(orders) != 1 || orders[0].Step != step {
			return fmt.Errorf("%s has the orders %+v, want %s", n.name, orders, step)
		}
		return nil
	})
}

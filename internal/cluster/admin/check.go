package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
)

const (
	// reportPatience is how long an agent is given to catch up with the Volumes,
	// and rebuildPatience to rebuild its ledger.
	reportPatience  = 15 * time.Second
	rebuildPatience = 5 * time.Minute
)

// Checkup is what Check found and left, and what it put right.
type Checkup struct {
	Findings []model.Finding
	Repairs  []model.Repair
}

type checker struct {
	*kube.Client
	repairing bool
	// working says, for each node that has a NodeStorage, whether its agent is at work.
	working map[string]bool
	Checkup
}

// Check compares what the agents report with the cluster's Volumes, PersistentVolumes,
// claims and VolumeSnapshotContents. With repair it has corrupt ledgers rebuilt, makes
// the objects that are missing, and brings a Volume's claim and a claim's size up to
// date. It deletes nothing. What it did is returned with any error.
func Check(ctx context.Context, client *kube.Client, repair bool) (Checkup, error) {
	c := &checker{Client: client, repairing: repair, working: map[string]bool{}}
	nodes, err := client.NodeStorages.List(ctx)
	if err != nil {
		return c.Checkup, fmt.Errorf("list the NodeStorages (if their CRD is gone, install the chart again): %w", err)
	}
	for _, node := range nodes {
		c.working[node.Name] = false
		if err := c.checkNode(ctx, node); err != nil {
			c.note("node "+node.Name, err.Error())
		}
	}
	if err := ctx.Err(); err != nil {
		return c.Checkup, err
	}
	if err = c.checkPersistent(ctx); err == nil {
		err = c.checkSnapshots(ctx)
	}
	if err == nil {
		err = c.addNodesFindings(ctx)
	}
	return c.Checkup, err
}

// addNodesFindings adds what the agents find on their nodes, about any subject that has no finding yet.
func (c *checker) addNodesFindings(ctx context.Context) error {
	nodes, err := c.NodeStorages.List(ctx)
	earlier := slices.Clone(c.Findings)
	for _, node := range nodes {
		for _, f := range node.Status.Findings {
			if c.working[node.Name] && !slices.ContainsFunc(earlier, func(e model.Finding) bool { return e.Subject == f.Subject }) {
				c.note(f.Subject, fmt.Sprintf("on node %s: %s", node.Name, f.Problem))
			}
		}
	}
	return err
}

func (c *checker) note(subject, problem string) {
	c.Findings = append(c.Findings, model.Finding{Subject: subject, Problem: problem})
}

// repair puts a problem right if that was asked for, and otherwise notes it.
func (c *checker) repair(subject, problem, done string, do func() error) (repaired bool) {
	if !c.repairing {
		c.note(subject, problem+"; --repair can put that right")
		return false
	}
	if err := do(); err != nil {
		c.note(subject, problem+", and the repair failed: "+err.Error())
		return false
	}
	c.Repairs = append(c.Repairs, model.Repair{Subject: subject, Done: done})
	return true
}

func corrupt(node *v1alpha1.NodeStorage) bool {
	ready := meta.FindStatusCondition(node.Status.Conditions, v1alpha1.ConditionReady)
	return ready != nil && ready.Reason == v1alpha1.ReasonLedgerCorrupt
}

func (c *checker) checkNode(ctx context.Context, node *v1alpha1.NodeStorage) error {
	id := node.Name
	if corrupt(node) && !c.repair("node "+id, "its ledger is corrupt", "its agent has set its corrupt files aside, and rebuilt its ledger", func() error {
		return c.rebuildLedger(ctx, node)
	}) {
		return nil
	}
	var orphans []v1alpha1.Orphan
	err := await(ctx, reportPatience, func() (err error) {
		node, orphans, err = c.orphansOn(ctx, id)
		return err
	})
	if node == nil {
		return err
	}
	if silence := nodecapacity.Silence(node); silence != "" {
		return errors.New("it cannot be checked: " + silence)
	}
	c.working[id] = true
	if pools := meta.FindStatusCondition(node.Status.Conditions, v1alpha1.ConditionPoolsAccepted); pools != nil && pools.Status == metav1.ConditionFalse {
		c.note("node "+id, "it refuses a Pool: "+pools.Message)
	}
	for _, orphan := range orphans {
		c.repair("volume "+orphan.Name, fmt.Sprintf("node %s has it, and it has no Volume", id), "made its Volume again, on node "+id, func() error {
			_, err := c.Volumes.Create(ctx, model.Adopted(node, orphan))
			return err
		})
	}
	for _, d := range node.Status.Disks {
		// A whole disk that nobody holds may be thrown away.
		spare := d.Door == "" && slices.ContainsFunc(node.Status.Pools, func(p v1alpha1.PoolRoom) bool { return p.Name == d.Pool && p.Kind == string(placement.Whole) })
		if state := model.DiskState(d.State); d.Failing || state == model.DiskMissing && !spare || state == model.DiskSetAside {
			c.note("disk "+d.ID, fmt.Sprintf("on node %s it is %s: %s", id, d.State, d.Reason))
		} else if i := slices.IndexFunc(node.Spec.Contested, func(other v1alpha1.ContestedDisk) bool { return other.Disk == d.ID }); i >= 0 {
			c.note("disk "+d.ID, fmt.Sprintf("on node %s it is %s, and node %s selects or holds it too; leave it to one of them", id, d.State, node.Spec.Contested[i].Node))
		}
	}
	return err
}

func (c *checker) rebuildLedger(ctx context.Context, node *v1alpha1.NodeStorage) error {
	annotations := map[string]string{v1alpha1.RepairAnnotation: string(uuid.NewUUID())}
	if err := c.NodeStorages.Patch(ctx, node, map[string]any{"metadata": map[string]any{"annotations": annotations}}); err != nil {
		return err
	}
	return await(ctx, rebuildPatience, func() error {
		now, err := c.NodeStorages.Get(ctx, node.Name)
		if err == nil && nodecapacity.Silence(now) != "" {
			return errors.New("its agent has not come back: see its log")
		}
		return err
	})
}

// orphansOn returns a node's volumes that have no Volume. It also fails if the
// node's report leaves any undescribed, as it does just after one is deleted.
func (c *checker) orphansOn(ctx context.Context, id string) (node *v1alpha1.NodeStorage, orphans []v1alpha1.Orphan, _ error) {
	node, err1 := c.NodeStorages.Get(ctx, id)
	volumes, err2 := c.Volumes.Where(v1alpha1.VolumeNodeField, id).Map(ctx)
	if err := cmp.Or(err1, err2); err != nil {
		return nil, nil, err
	}
	unknown := nodecapacity.VolumeCount(node)
	for name := range volumes {
		if nodecapacity.Counted(node, name) {
			unknown--
		}
	}
	for _, orphan := range node.Status.Orphans {
		if volumes[orphan.Name] == nil {
			unknown, orphans = unknown-1, append(orphans, orphan)
		}
	}
	for _, t := range node.Status.Transfers {
		ordered := slices.ContainsFunc(node.Spec.Transfers, func(order v1alpha1.TransferOrder) bool { return order.ID == t.ID })
		for _, left := range copiesOf(t) {
			if !ordered && left.Kept == "" && nodecapacity.Silence(node) == "" {
				return node, orphans, fmt.Errorf("it has %s, a %s copy of volume %s, which no move accounts for: %s", left.Name, left.Role, left.Volume, lostMoveRunbook)
			}
			if volumes[left.Name] == nil && nodecapacity.Counted(node, left.Name) {
				unknown--
			}
		}
	}
	standbys, err := c.checkStandbys(ctx, node)
	if err != nil {
		return node, orphans, err
	}
	unknown -= standbys
	if unknown > 0 && nodecapacity.Silence(node) == "" {
		return node, orphans, fmt.Errorf("%d of its volumes have no Volume, and are unfinished or not yet described: run berth volumes in its agent's pod", unknown)
	}
	return node, orphans, nil
}

// checkStandbys returns how many of a node's volumes are standbys or their journals. It fails if one has outlived its Volume.
func (c *checker) checkStandbys(ctx context.Context, node *v1alpha1.NodeStorage) (records int, _ error) {
	for _, s := range node.Status.Standbys {
		records += s.Records
		if s.Records == 0 || nodecapacity.Silence(node) != "" || slices.ContainsFunc(node.Spec.Standbys, func(order v1alpha1.StandbyOrder) bool { return order.ID == s.ID }) {
			continue
		}
		if v, err := c.Volumes.Find(ctx, cmp.Or(s.Volume, "-")); err != nil || v == nil || v.Spec.Forgotten {
			return records, cmp.Or(err, fmt.Errorf("it keeps %s, which may be the last copy of volume %q: run berth volume keep or discard in its agent's pod", model.StandbyName(s.ID), s.Volume))
		}
	}
	return records, nil
}

// await repeats try until it succeeds, and otherwise returns its last error.
func await(ctx context.Context, patience time.Duration, try func() error) error {
	for deadline := time.Now().Add(patience); ; {
		if err := try(); err == nil || time.Now().After(deadline) || async.Sleep(ctx, reportPoll) != nil {
			return err
		}
	}
}

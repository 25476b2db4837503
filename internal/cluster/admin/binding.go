package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/retry"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/model"
)

var errUnanswered = errors.New("its agent has not answered")

// settledVolumes lists the Volumes, once the agents that are at work have had time to answer for them.
func (c *checker) settledVolumes(ctx context.Context) (volumes []*v1alpha1.Volume, err error) {
	_ = await(ctx, reportPatience, func() error { // What stays unanswered is reported volume by volume.
		if volumes, err = c.Volumes.List(ctx); err == nil && slices.ContainsFunc(volumes, func(v *v1alpha1.Volume) bool {
			return c.working[v.Spec.Node] && v.Spec.Published && !v.Spec.Erase && !v.Spec.Forgotten &&
				(v.Status.Phase == "" || inspect.Leads(v) && inspect.Disputed(v))
		}) {
			return errUnanswered
		}
		return nil
	})
	return volumes, err
}

// undisputed says whether a Volume's node agrees about whose it is, and otherwise notes that.
func (c *checker) undisputed(subject string, v *v1alpha1.Volume) bool {
	switch namespace, name, _ := strings.Cut(v.Status.Claim, "/"); {
	case v.Status.Phase == "":
		c.note(subject, fmt.Sprintf("node %s has not said that it has it", v.Spec.Node))
	case !inspect.Disputed(v):
		return true
	case name == "":
		c.note(subject, fmt.Sprintf("its Volume names %s, but a pod of namespace %s has been given it since", model.VolumeOf(v).Binding(), namespace))
	default:
		c.note(subject, fmt.Sprintf("its Volume names %s, but the record on node %s names %s", model.VolumeOf(v).Binding(), v.Spec.Node, v.Status.Claim))
	}
	return false
}

// rebind checks that a Volume, and its node's record, name whoever has it. The
// function returns the Volume as it should be, or nil if it is so.
func (c *checker) rebind(ctx context.Context, subject string, v *v1alpha1.Volume, rebound func(*v1alpha1.Volume) *v1alpha1.Volume) {
	want := rebound(v)
	if want == nil {
		c.undisputed(subject, v)
		return
	}
	from, to := model.VolumeOf(v).Binding().String(), model.VolumeOf(want).Binding().String()
	if from == to && !inspect.Disputed(v) {
		return
	} else if from == to {
		from = v.Status.Claim
	}
	c.repair(subject, fmt.Sprintf("%s gives it to %s, but it is recorded for %s", want.Spec.BoundBy.Name, to, from), "recorded it for "+to, func() error {
		err := retry.RetryOnConflict(retry.DefaultRetry, func() error {
			now, err := c.Volumes.Get(ctx, v.Name)
			if err == nil && rebound(now) != nil {
				_, err = c.Volumes.Update(ctx, rebound(now))
			}
			return err
		})
		if err != nil {
			return err
		}
		return await(ctx, reportPatience, func() error {
			now, err := c.Volumes.Get(ctx, v.Name)
			if err == nil && now.Status.Claim != to {
				return fmt.Errorf("the record on node %s has not followed yet", v.Spec.Node)
			}
			return err
		})
	})
}

// checkClaims looks at the claims that a volume's PersistentVolumes are bound to.
func (c *checker) checkClaims(ctx context.Context, v *v1alpha1.Volume, persistent []*corev1.PersistentVolume, claims map[string]*corev1.PersistentVolumeClaim) {
	var holders []string
	for _, pv := range persistent {
		if !inspect.Bound(pv) {
			continue
		}
		key := pv.Spec.ClaimRef.Namespace + "/" + pv.Spec.ClaimRef.Name
		holders = append(holders, key)
		claim := claims[key]
		if claim == nil || !inspect.AwaitsNode(claim) {
			continue
		}
		size := pv.Spec.Capacity.Storage().String()
		if patch := inspect.GrownStatus(claim, pv, v); patch == nil {
			c.note("claim "+key, "its filesystem grows to "+size+" when it is next mounted, and no other growth starts until then: restart its pods")
		} else {
			c.repair("claim "+key, "it has grown to "+size+", and its status does not say so", "gave it its new size, "+size, func() error {
				return c.Claims.Patch(ctx, claim, patch, "status")
			})
		}
	}
	if len(holders) > 1 {
		c.note("volume "+v.Name, "several PersistentVolumes give it to claims, which share its data: "+strings.Join(holders, ", "))
	}
}

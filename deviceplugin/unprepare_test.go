//go:build root

package deviceplugin_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	resourceapi "k8s.io/api/resource/v1"
	draapi "k8s.io/kubelet/pkg/apis/dra/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/driver/dra"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed"
)

// prepared returns a tenant whose claim has the only disk, and that claim.
func prepared(t *testing.T) (tenant, *resourceapi.ResourceClaim) {
	m := &simulation{machine: newAgent(t, 1, v1alpha1.AfterUseWipe)}
	conn, err := socket.GRPC(dra.Socket(m.config.KubeletDir))
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	m.dra = draapi.NewDRAPluginClient(conn)
	n := tenant{simulation: m, t: t, name: "first", random: rand.New(rand.NewPCG(0, 0))}
	check(t, os.MkdirAll(filepath.Join(m.config.KubeletDir, "pods"), 0o750))
	_, err = n.allocate(1)
	check(t, err)
	testbed.Eventually(t, n.prepare)
	fill(t, n.name, m.disks...)
	claim, err := claimFiles(n.dir).ResourceClaim(t.Context(), "", n.name)
	check(t, err)
	return n, claim
}

func (n tenant) update(claim *resourceapi.ResourceClaim) {
	text, err := json.Marshal(claim)
	check(n.t, err)
	check(n.t, os.WriteFile(claimFiles(n.dir).path(n.name), text, 0o600))
}

func (n tenant) awaitTenancy(stay model.ClaimPhase, lasting bool) {
	n.t.Helper()
	testbed.Eventually(n.t, func() error {
		if all := n.agent.View().Claimables(); len(all) != 1 || all[0].Tenancy.Phase != stay || all[0].Tenancy.Lasting != lasting {
			return fmt.Errorf("the disks are %+v", all)
		}
		return nil
	})
}

func TestALaterPodOfASharedClaimDelaysTheWipe(t *testing.T) {
	n, claim := prepared(t)
	later := filepath.Join(n.config.KubeletDir, "pods", "later")
	check(t, os.Mkdir(later, 0o750))
	claim.Status.ReservedFor[0].UID = "later"
	n.update(claim)
	testbed.Eventually(t, n.unprepare)
	testbed.Eventually(t, func() error {
		disks, err := n.agent.View().Disks(t.Context(), n.disks[0].Path)
		if err == nil && !strings.Contains(disks[0].Reason, "directory of pod later") {
			err = fmt.Errorf("got %+v", disks)
		}
		return err
	})
	assertFull(t, n.name, n.disks...)
	check(t, os.Remove(later))
	n.awaitTenancy("", false)
}

func TestAClaimThatIsAnnotatedInUseKeepsItsData(t *testing.T) {
	n, claim := prepared(t)
	claim.Annotations = map[string]string{v1alpha1.AllocateAnnotation: v1alpha1.AllocateImmediately}
	n.update(claim)
	testbed.Eventually(t, n.unprepare)
	n.awaitTenancy(model.Idle, true)
	assertFull(t, n.name, n.disks...)
}

func TestAClaimThatCannotBeReadKeepsItsDataUntilItCan(t *testing.T) {
	for annotation, stay := range map[string]model.ClaimPhase{v1alpha1.AllocateImmediately: model.Idle, "": ""} {
		t.Run(annotation, func(t *testing.T) {
			n, claim := prepared(t)
			check(t, os.Remove(claimFiles(n.dir).path(n.name)))
			testbed.Eventually(t, n.unprepare)
			n.awaitTenancy(model.Idle, false)
			n.stop()
			assertFull(t, n.name, n.disks...)
			claim.Annotations = map[string]string{v1alpha1.AllocateAnnotation: annotation}
			n.update(claim)
			n.startAgent()
			n.awaitTenancy(stay, stay == model.Idle)
		})
	}
}

//go:build root

package deviceplugin_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/deviceplugin"
	"berth.io/berth/internal/driver/device/disks"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/testbed"
)

// stallingMirror holds up wipes, which wait for the mirror, while it is stalled.
type stallingMirror struct {
	ledger.Mirror
	stalled atomic.Bool
}

func (s *stallingMirror) Save(ctx context.Context, owners ledger.Owners) error {
	if s.stalled.Load() {
		return errors.New("stalled")
	}
	return s.Mirror.Save(ctx, owners)
}

func TestASlowWipeFailsTheStartAndALaterOneSucceeds(t *testing.T) {
	m := newMachine(t, 1)
	mirror := &stallingMirror{Mirror: ledger.FileMirror(m.config.Root + "/owners.json")}
	m.config.Mirror = mirror
	m.startAgent()
	m.setPools(m.pool("raw", v1alpha1.AfterUseWipe, m.disks...))
	first := m.mustAdmit("first", 1)
	fill(t, "first", m.start(t, first)...)
	mirror.stalled.Store(true)
	m.remove(t, first)
	second := m.mustAdmit("second", 1)
	m.assertRefused(second, "still being wiped")
	m.Await(raw, 1, 0)
	mirror.stalled.Store(false)
	assertFull(t, "", m.start(t, second)...)
}

func TestAReservationEndsOnlyIfNoPodWasGivenTheDisk(t *testing.T) {
	m := newMachine(t, 2)
	core, err := storage.Open(t.Context(), storage.Config{
		Root: m.config.Root, KubeletDir: m.config.KubeletDir, ReservationGrace: time.Nanosecond, Log: m.config.Log,
	})
	check(t, err)
	defer core.Close()
	check(t, core.SetPools(t.Context(), []v1alpha1.Pool{m.pool("raw", v1alpha1.AfterUseWipe, m.disks...)}))
	plugin, err := m.newPlugin(deviceplugin.WithLedger(disks.Ledger{Engine: core}))
	check(t, err)
	check(t, plugin.Serve())
	defer func() { check(t, plugin.Stop()) }()
	ids := m.Await(raw, 2, 0)
	pulling := m.mustAdmit("pulling-its-image", 1)
	_, err = m.Allocate(raw, ids[1]) // This pod's admission then fails.
	check(t, err)
	if free := core.Capacity().Pools[0].FreeBytes(); free != 0 {
		t.Fatalf("claims can still take %d bytes", free)
	}

	ctx, cancel := context.WithCancel(t.Context())
	ran := make(chan error)
	go func() { ran <- core.Run(ctx) }()
	defer func() { cancel(); check(t, <-ran) }()
	testbed.Eventually(t, func() error {
		for _, offer := range core.View().Offers(v1alpha1.DoorDevicePlugin) {
			if reserved, wanted := offer.Owner.Door != "", offer.ID.Short() == ids[0]; reserved != wanted {
				return errors.New("reserved for " + offer.Owner.String() + ": " + string(offer.ID))
			}
		}
		return nil
	})
	m.start(t, pulling)
}

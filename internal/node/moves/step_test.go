package moves

import (
	"testing"

	"berth.io/berth/internal/model"
)

func TestTheRolesDecideWhatAnInterruptedTransferNeeds(t *testing.T) {
	var (
		volume     = model.Volume{Name: "v", State: model.VolumeReady}
		moved      = model.Volume{Name: "v", State: model.VolumeReady, Epoch: 1}
		sealed     = model.Volume{Name: "v", State: model.VolumeReady, Role: model.Sealed}
		retired    = model.Volume{Name: "old", State: model.VolumeRetired, Role: model.Retired}
		kept       = model.Volume{Name: "old", State: model.VolumeRetired, Role: model.Retired, Reason: "it differs"}
		reserved   = model.Volume{Name: "new", State: model.VolumeReserved, Role: model.Incoming, Epoch: 1}
		incoming   = model.Volume{Name: "new", State: model.VolumeIncoming, Role: model.Incoming, Epoch: 1}
		received   = model.Volume{Name: "new", State: model.VolumeIncoming, Role: model.Received, Epoch: 1}
		committing = model.Volume{Name: "v", State: model.VolumeIncoming, Role: model.Received, Epoch: 1}
		deleting   = model.Volume{Name: "new", State: model.VolumeDeleting, Role: model.Received, Epoch: 1}
	)
	for name, test := range map[string]struct {
		copies
		want step
	}{
		"no copy":                              {copies{volume: volume, volumeHere: true}, leave},
		"reserved":                             {copies{volume: volume, volumeHere: true, fresh: reserved}, send},
		"reserved for a deleted volume":        {copies{fresh: reserved}, undo},
		"half copied":                          {copies{volume: volume, volumeHere: true, fresh: incoming}, send},
		"half copied, and the volume away":     {copies{volume: volume, fresh: incoming}, leave},
		"half copied, and the volume unknown":  {copies{fresh: incoming}, leave},
		"a copy of an earlier epoch":           {copies{volume: moved, volumeHere: true, fresh: incoming}, undo},
		"sealed":                               {copies{volume: sealed, old: sealed, volumeHere: true, fresh: incoming}, undo},
		"sealed alone":                         {copies{volume: sealed, old: sealed, volumeHere: true}, undo},
		"sealed, and half undone":              {copies{volume: sealed, old: sealed, volumeHere: true, fresh: deleting, freshHere: true, sent: true}, undo},
		"sent":                                 {copies{volume: sealed, old: sealed, volumeHere: true, fresh: received, freshHere: true, sent: true}, commit},
		"sent, and the digest lost":            {copies{volume: sealed, old: sealed, volumeHere: true, fresh: received, freshHere: true}, undo},
		"sent, and the new copy away":          {copies{volume: sealed, old: sealed, volumeHere: true, fresh: received, sent: true}, undo},
		"sent, and the volume unsealed since":  {copies{volume: volume, volumeHere: true, fresh: received, freshHere: true, sent: true}, undo},
		"received alone":                       {copies{fresh: received, freshHere: true}, commit},
		"erased alone":                         {copies{fresh: deleting}, leave},
		"retired and received":                 {copies{old: retired, fresh: received, freshHere: true}, commit},
		"half committed":                       {copies{old: retired, volume: committing, fresh: committing, volumeHere: true, freshHere: true}, commit},
		"committed":                            {copies{old: retired, volume: moved, volumeHere: true}, release},
		"committed, and the new copy away":     {copies{old: retired, volume: moved}, leave},
		"committed, and the new copy unknown":  {copies{old: retired}, leave},
		"committed, and the old copy differed": {copies{old: kept, volume: moved, volumeHere: true}, leave},
	} {
		if got := test.next(); got != test.want {
			t.Errorf("%s: got %s, want %s", name, got, test.want)
		}
	}
}

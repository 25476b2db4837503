package nodesync

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/storage/ledger"
)

// mirror keeps the owners of whole disks in the NodeStorage, which outlives the
// node's root. A copy in the root outlives the NodeStorage, and serves berth check.
type mirror struct {
	report *statusWriter
	local  ledger.Mirror
}

// Load returns the later of the two records, or the one that is not corrupt.
func (m mirror) Load(ctx context.Context) (ledger.Owners, error) {
	m.report.mu.Lock()
	text := m.report.owners
	m.report.mu.Unlock()
	local, localErr := m.local.Load(ctx)
	if text == "" || errors.Is(localErr, ledger.ErrNewer) {
		return local, localErr
	}
	owners, err := ledger.ParseOwners(fmt.Sprintf("status.owners of NodeStorage %q", m.report.id), []byte(text))
	if localErr == nil && (errors.Is(err, ledger.ErrCorrupt) || err == nil && local.Generation > owners.Generation) {
		return local, nil
	}
	return owners, err
}

func (m mirror) Save(ctx context.Context, owners ledger.Owners) error {
	text, err := json.Marshal(owners)
	if err != nil {
		return err
	}
	if err := m.local.Save(ctx, owners); err != nil {
		return err
	}
	m.report.mu.Lock()
	defer m.report.mu.Unlock()
	m.report.owners = string(text)
	return m.report.writeLocked(ctx, func(*v1alpha1.NodeStorage) {})
}

package nodesync

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/volumes"
)

// transferPoll is how often a node that has transfers reports their progress.
const transferPoll = 2 * time.Second

// watchProgress also notices the copies that an operator discards or keeps, and those that a rebuilt ledger finds.
func (t *transfers) watchProgress(ctx context.Context) {
	for async.Sleep(ctx, transferPoll) == nil {
		if seen := t.storage.Get(t.Agent.NodeID); seen != nil && len(seen.Status.Transfers) > 0 || len(t.core.Volumes.Transfers.Copies()) > 0 {
			t.announce()
		}
	}
}

// publishTransfers writes at once, since a pod may be waiting for the answer.
func (t *transfers) publishTransfers(ctx context.Context, id string) error {
	t.report.observe(t.storage.Get(id))
	return t.report.write(ctx, func(object *v1alpha1.NodeStorage) { object.Status.Transfers = t.statuses() })
}

func (t *transfers) statuses() []v1alpha1.TransferStatus {
	byID, senders := map[string]v1alpha1.TransferStatus{}, map[string]*volumes.Sender{}
	t.mu.Lock()
	for id, p := range t.parts {
		if byID[id] = p.status; p.sender != nil {
			senders[id] = p.sender
		}
	}
	t.mu.Unlock()
	for id, sender := range senders {
		status, sent := byID[id], sender.Status()
		status.Stage, status.Slow, status.Digest = string(sent.Stage), sent.Slow, string(sent.Digest)
		status.DoneBytes, status.TotalBytes, status.SentBytes = sent.DoneBytes, sent.TotalBytes, sent.SentBytes
		if status.Reason == "" {
			status.Reason, status.Retrying, status.Failed = sent.Reason, sent.Retrying, sent.Stage == volumes.StageFailed
		}
		if status.Cancelled = sent.Cancelled; status.Failed {
			status.Retrying = false
		}
		byID[id] = status
	}
	// The ledger is read last, so a copy is never older than what is said of its transfer.
	for _, v := range t.core.Volumes.Transfers.Copies() {
		status := byID[v.Transfer]
		found := &v1alpha1.TransferCopyStatus{Name: v.Name, Volume: cmp.Or(v.Of, v.Name), Pool: v.Pool, Epoch: v.Epoch, Role: string(v.Role), Kept: v.Reason}
		if status.ID = v.Transfer; v.Role == model.Incoming || v.Role == model.Received {
			status.New = found
		} else {
			status.Old = found
		}
		byID[v.Transfer] = status
	}
	return slices.SortedFunc(maps.Values(byID), func(a, b v1alpha1.TransferStatus) int { return cmp.Compare(a.ID, b.ID) })
}

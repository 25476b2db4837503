package admin

import (
	"context"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/kube"
)

// reportPoll is how often a node's report is read while something waits for it.
const reportPoll = 250 * time.Millisecond

// follow shows a node's report to look until that is done, and returns its last error.
func follow(ctx context.Context, client *kube.Client, node string, look func(*v1alpha1.NodeStorage) (done bool, _ error)) error {
	for async.Sleep(ctx, reportPoll) == nil {
		storage, err := client.NodeStorages.Get(ctx, node)
		if err != nil {
			return err
		}
		if done, err := look(storage); done {
			return err
		}
	}
	return ctx.Err()
}

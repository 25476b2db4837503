package joined

import (
	"context"
	"time"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/logonce"
	"berth.io/berth/internal/node/supervisor"
)

// reservePeriod is how often a node takes back the reserve that a start gave up.
const reservePeriod = 5 * time.Second

// keepReserve holds space for the next start, until ctx ends.
func (c *Config) keepReserve(ctx context.Context) {
	var failures logonce.Filter
	for {
		if err := supervisor.RefillReserve(c.Root); failures.Fresh(err) {
			c.Kubelet.Logger.Warn("cannot hold space in reserve on the root", "error", err)
		}
		if async.Sleep(ctx, reservePeriod) != nil {
			return
		}
	}
}

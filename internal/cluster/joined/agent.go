package joined

import (
	"context"
	"errors"
	"time"

	"berth.io/berth/internal/cluster/nodesync"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/ledger"
)

// patience is how long the API server gets to answer.
const patience = 5 * time.Second

// runAgent serves the volumes and devices that pods have already while the API
// server is away, and then opens the agent afresh, by the server's records.
func runAgent(ctx context.Context, config nodesync.Config) error {
	ask := func() error {
		ctx, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		_, err := config.Client.Nodes.Find(ctx, config.NodeName)
		return err
	}
	if ask() != nil && ctx.Err() == nil {
		config.Agent.DRA.Objects, config.Agent.DRA.NodeName = config.Client, config.NodeName
		away, back := context.WithCancel(ctx)
		asked := make(chan struct{})
		go func() {
			defer close(asked)
			defer back()
			_ = kube.Persist(away, config.Agent.Log, ask) // Only ctx makes it fail.
		}()
		if err := runAlone(away, config.Agent); err != nil && away.Err() == nil {
			config.Agent.Log.Warn("volumes and devices must wait for the API server", "error", err)
		}
		<-asked
	}
	return nodesync.Run(ctx, config)
}

func runAlone(ctx context.Context, config agent.Config) error {
	config.Mirror, config.Clustered = frozen{storage.DefaultMirror(config.Root)}, true
	alone, err := agent.Open(ctx, config)
	if err != nil {
		return err
	}
	return errors.Join(alone.Run(ctx), alone.Close())
}

// frozen lets no disk change hands, since the cluster's record could not follow.
type frozen struct{ ledger.Mirror }

func (f frozen) Save(ctx context.Context, owners ledger.Owners) error {
	if last, err := f.Load(ctx); err == nil && last.Same(owners) {
		return nil
	}
	return errors.New("the API server is away, and keeps the owners of disks")
}

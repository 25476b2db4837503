package agent_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/testbed"
)

func poolText(names ...string) (text []byte) {
	for _, name := range names {
		text = fmt.Appendf(text, "---\n{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: %s}, spec: {lvm: {}, disks: {paths: [/dev/%[1]s]}}}\n", name)
	}
	return text
}

func poolNames(pools []v1alpha1.Pool) (names []string) {
	for _, pool := range pools {
		names = append(names, pool.Name)
	}
	return names
}

// logLines takes a log's records.
type logLines chan string

func (l logLines) Write(p []byte) (int, error) { l <- string(p); return len(p), nil }

func (l logLines) await(text string) {
	for line := range l {
		if strings.Contains(line, text) {
			return
		}
	}
}

func poolFile(t *testing.T, text []byte) (agent.PoolFile, logLines) {
	path, log := filepath.Join(t.TempDir(), "pools.yaml"), make(logLines, 100)
	testbed.Check(t, os.WriteFile(path, text, 0o600))
	return agent.PoolFile{Path: path, Selected: func(p *v1alpha1.Pool) bool { return p.Name != "elsewhere" }, Log: slog.New(slog.NewTextHandler(log, nil))}, log
}

func TestOnlyThisNodesPoolsAreRead(t *testing.T) {
	s, _ := poolFile(t, append(poolText("a", "elsewhere"), "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: other}}"...))
	got, err := s.Read()
	testbed.Check(t, err)
	testbed.WantEqual(t, "the Pools", poolNames(got), []string{"a"})
}

func TestOnlyAWholeAndSoundEditComesIntoForce(t *testing.T) {
	s, log := poolFile(t, poolText("a"))
	inForce, err := s.Read()
	testbed.Check(t, err)
	edits := make(chan []string, 100)
	testbed.Background(t, func(ctx context.Context) {
		refusal := errors.New("the ledger is busy")
		testbed.WantError(t, s.Follow(ctx, inForce, func(_ context.Context, pools []v1alpha1.Pool) (err error) {
			edits <- poolNames(pools)
			err, refusal = refusal, nil
			return err
		}), "")
	})
	testbed.Check(t, durable.WriteFile(s.Path, append(poolText("b"), "---\n{apiVersion: ["...), 0o600))
	log.await("pools.yaml:4")

	// What has been written so far is sound, and would take a Pool away.
	file, err := os.Create(s.Path)
	testbed.Check(t, err)
	_, err = file.Write(poolText("b"))
	testbed.Check(t, err)
	log.await("is still being written")
	_, err = file.Write(poolText("a"))
	testbed.Check(t, err, file.Close())
	for _, try := range []string{"the edit", "its retry"} {
		testbed.WantEqual(t, try, <-edits, []string{"b", "a"})
	}
}

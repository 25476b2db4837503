package cgroup

import (
	"context"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"time"

	systemd "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
	"k8s.io/utils/cpuset"
)

const systemdTimeout = 30 * time.Second

func (g Group) unit() string { return filepath.Base(g.path) }

func property[T bool | uint64 | []byte](name string, value T) systemd.Property {
	return systemd.Property{Name: name, Value: dbus.MakeVariant(value)}
}

// properties tell systemd the limits, since it writes its own over the files when it reloads.
func (l Limits) properties() []systemd.Property {
	limit := func(n int64) uint64 {
		if n == 0 {
			return math.MaxUint64
		}
		return uint64(n)
	}
	swap := uint64(math.MaxUint64)
	if l.Memory > 0 {
		swap = 0
	}
	// systemd stores a quota in whole percent of a CPU, and would round it down.
	const percent = 10_000
	perSecond := (l.Quota*(1_000_000/Period) + percent - 1) / percent * percent
	return []systemd.Property{
		property("MemoryAccounting", true), property("TasksAccounting", true), property("IOAccounting", true),
		property("CPUWeight", l.weight()), property("CPUQuotaPerSecUSec", limit(perSecond)),
		property("MemoryMax", limit(l.Memory)), property("MemorySwapMax", swap), property("TasksMax", limit(l.PIDs)),
	}
}

// ask connects afresh, because systemd drops its connections when it is upgraded.
func (g Group) ask(ctx context.Context, do func(context.Context, *systemd.Conn) error) error {
	ctx, cancel := context.WithTimeout(ctx, systemdTimeout)
	defer cancel()
	conn, err := systemd.NewWithContext(ctx)
	if err == nil {
		defer conn.Close()
		err = do(ctx, conn)
	}
	if err != nil {
		return fmt.Errorf("ask systemd about %s: %w", g.unit(), err)
	}
	return nil
}

func (g Group) startSlice(ctx context.Context, properties []systemd.Property) error {
	return g.ask(ctx, func(ctx context.Context, conn *systemd.Conn) error {
		done := make(chan string, 1)
		// Without default dependencies, a shutdown leaves it to the kubelet to stop the pods.
		_, err := conn.StartTransientUnitContext(ctx, g.unit(), "replace", append(properties, property("DefaultDependencies", false)), done)
		if isNamed(err, "UnitExists") {
			if err := conn.SetUnitPropertiesContext(ctx, g.unit(), true, properties...); err != nil {
				return err
			}
			_, err = conn.StartUnitContext(ctx, g.unit(), "replace", done)
		}
		return awaitJob(ctx, done, err)
	})
}

func (g Group) stopSlice(ctx context.Context) error {
	return g.ask(ctx, func(ctx context.Context, conn *systemd.Conn) error {
		done := make(chan string, 1)
		_, err := conn.StopUnitContext(ctx, g.unit(), "replace", done)
		if isNamed(err, "NoSuchUnit") {
			return nil
		}
		return awaitJob(ctx, done, err)
	})
}

func (g Group) restrictSlice(ctx context.Context, name string, set cpuset.CPUSet) error {
	var mask []byte
	for _, id := range set.List() {
		mask = append(mask, make([]byte, id/8+1-len(mask))...)
		mask[id/8] |= 1 << (id % 8)
	}
	return g.ask(ctx, func(ctx context.Context, conn *systemd.Conn) error {
		return conn.SetUnitPropertiesContext(ctx, g.unit(), true, property(name, mask))
	})
}

func isNamed(err error, name string) bool {
	failure, ok := errors.AsType[dbus.Error](err)
	return ok && failure.Name == "org.freedesktop.systemd1."+name
}

// awaitJob waits for a job's result, unless err says that there is no job.
func awaitJob(ctx context.Context, done <-chan string, err error) error {
	if err != nil {
		return err
	}
	select {
	case result := <-done:
		if result != "done" {
			return fmt.Errorf("its job ended as %q", result)
		}
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

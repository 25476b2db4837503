package deviceplugin_test

import (
	"log/slog"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/sets"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/deviceplugin"
	"berth.io/berth/internal/testbed"
)

// faultyLedger starts empty, and after each change offers devices that have no ID.
type faultyLedger struct {
	deviceplugin.Ledger
	changed chan struct{}
	asked   bool
}

func (l *faultyLedger) Changed() <-chan struct{} { return l.changed }

func (l *faultyLedger) Offers() (byPool map[string][]*pluginapi.Device, _ sets.Set[string]) {
	if l.asked {
		byPool = map[string][]*pluginapi.Device{"a": {{}}, "b": {{}}}
	}
	l.asked = true
	return byPool, nil
}

func TestALastingFailureIsLoggedOnce(t *testing.T) {
	var log strings.Builder
	ledger := &faultyLedger{changed: make(chan struct{})}
	plugin, err := deviceplugin.NewBlockDevicePlugin(
		deviceplugin.WithLedger(ledger), deviceplugin.WithPluginDirectory(t.TempDir()), deviceplugin.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
	testbed.Check(t, err)
	testbed.Check(t, plugin.Serve())
	for range 20 {
		ledger.changed <- struct{}{}
	}
	testbed.Check(t, plugin.Stop())
	if strings.Count(log.String(), "Cannot offer every Pool") != 1 {
		t.Errorf("the log is:\n%s", &log)
	}
}

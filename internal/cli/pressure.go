package cli

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/resource"

	"berth.io/berth/kubelet"
)

// pressureFlags adds the flags that say what a node keeps free.
func pressureFlags(cmd *cobra.Command, pressure *kubelet.Pressure) {
	flags := cmd.Flags()
	threshold := func(into **kubelet.Threshold) func(string) error {
		return func(text string) error {
			t, err := parseThreshold(text)
			*into = &t
			return err
		}
	}
	flags.Func("min-free-memory", "evict pods to keep this `size` or percentage of memory available; 0 for never (default: 100Mi)", threshold(&pressure.MinFreeMemory))
	flags.Func("min-free-disk", "remove pulled images, then evict pods, to keep this `size` or percentage of disk free; 0 for never (default: 10%, and at most 1Gi on one machine)",
		threshold(&pressure.MinFreeDisk))
	flags.Func("pressure-period", "keep new pods out for this `duration` after a shortage (default: 1m, or 5m in a cluster)", func(text string) (err error) {
		if pressure.Period, err = time.ParseDuration(text); err != nil || pressure.Period <= 0 {
			return errors.New("give a duration above 0, such as 30s")
		}
		return nil
	})
}

// parseThreshold reads a quantity such as "500Mi", or a percentage such as "5%".
func parseThreshold(text string) (kubelet.Threshold, error) {
	var t kubelet.Threshold
	var err error
	if number, relative := strings.CutSuffix(text, "%"); relative {
		t.Percent, err = strconv.ParseFloat(number, 64)
	} else {
		var bytes resource.Quantity
		bytes, err = resource.ParseQuantity(text)
		t.Bytes = bytes.Value()
	}
	if inRange := t.Bytes >= 0 && t.Percent >= 0 && t.Percent < 100; err != nil || !inRange {
		return t, errors.New("give a size such as 500Mi, a percentage below 100 such as 5%, or 0")
	}
	return t, nil
}

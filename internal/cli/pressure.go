package cli

import (
	"errors"
	"time"

	"github.com/spf13/cobra"

	"berth.io/berth/kubelet"
)

// pressureFlags adds the flags that say what a node keeps free.
func pressureFlags(cmd *cobra.Command, pressure *kubelet.Pressure) {
	flags := cmd.Flags()
	threshold := func(into **kubelet.Threshold) func(string) error {
		return func(text string) error {
			t, err := kubelet.ParseThreshold(text)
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

package node_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestAPodsOutputIsBoundedWithOrWithoutTheNode(t *testing.T) {
	b := berthnode.New(t).Start()
	file, volume, mount := journal(t)
	dir := filepath.Dir(file)
	// Each round writes 11 MiB, and the next waits until the test has seen that rotated.
	script := `for round in $(seq 12); do until test -e /journal/$round; do sleep 0.1; done
yes ` + strings.Repeat("x", 4000) + ` | head -c 11534336; head -c 11534336 /dev/zero >>/dev/termination-log; done; ` + idle
	b.Apply(pod("p", volume, only(script, mount)))
	uid := string(b.AwaitPod("p", podspec.Ready).UID)
	log := filepath.Join(b.Root, "kubelet", "pod-logs", uid, "main", "0.log")
	message := filepath.Join(b.Root, "kubelet", "pods", uid, "containers", "main", "0")
	flood := func(from, to int) {
		for round := from; round <= to; round++ {
			write(t, filepath.Join(dir, fmt.Sprint(round)), "")
			testbed.Eventually(t, func() error {
				files, _ := filepath.Glob(log + ".*")
				for later := round; later < 2*round+2; later++ {
					if _, err := os.Stat(fmt.Sprintf("%s.%d", log, later)); err == nil && len(files) <= 4 {
						return nil
					}
				}
				return fmt.Errorf("after round %d the rotated logs are %q", round, files)
			})
		}
		testbed.Eventually(t, func() error {
			var stat unix.Stat_t
			if err := unix.Stat(message, &stat); err != nil || stat.Size == 0 || stat.Blocks*512 > 3<<20 {
				return fmt.Errorf("the termination message takes %d bytes (%w)", stat.Blocks*512, err)
			}
			return nil
		})
	}
	flood(1, 2)
	b.Kill()
	defer b.Start()
	flood(3, 7)
}

func TestTheLogOfAPodThatFailedBeforeItStartedSaysSo(t *testing.T) {
	b := berthnode.New(t).Start()
	b.MustWith(pod("p", "activeDeadlineSeconds: 1", "containers: [{name: main, image: localhost/absent, imagePullPolicy: Never}]"), "apply", "-f", "-")
	eventuallyPrints(t, b, []string{"logs", "p"}, "pod p has failed", "never started", "activeDeadlineSeconds")
}

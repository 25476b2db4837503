package volume

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/mounts"
)

// nfsTimeout bounds one try at mounting an export.
const nfsTimeout = time.Minute

// mountNFS runs the helper itself. Through mount(8) it would outlive a try that was given up, and mount the export later.
func mountNFS(ctx context.Context, p *plan) error {
	source, err := podspec.NFSSource(p.pv.Spec.NFS)
	if err != nil {
		return err
	}
	if _, err := command.Find("mount.nfs"); err != nil {
		return errors.New("mount.nfs is not installed: install nfs-common or nfs-utils")
	}
	// Those that begin with x- are for mount(8) and systemd.
	asked := slices.DeleteFunc(strings.Split(strings.Join(p.pv.Spec.MountOptions, ","), ","), func(option string) bool {
		return option == "" || strings.HasPrefix(strings.ToLower(option), "x-")
	})
	// The last of two options counts. The pod's worker does the retrying, and never in the background.
	options := slices.Concat([]string{"retry=0"}, asked, []string{"fg"})
	if p.ReadOnly {
		options = append(options, "ro")
	}
	ctx, cancel := context.WithTimeout(ctx, nfsTimeout)
	defer cancel()
	if _, err := command.Run(ctx, "mount.nfs", source, p.target(), "-n", "-o", strings.Join(options, ",")); err != nil {
		return fmt.Errorf("mount %s: %w", source, err)
	}
	mounted, err := mounts.IsMounted(p.target())
	if err == nil && !mounted {
		err = fmt.Errorf("mount.nfs reported success for %s, but nothing is mounted", source)
	}
	return err
}

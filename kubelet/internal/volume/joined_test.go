//go:build root

package volume_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet/internal/volume"
)

// plane is a control plane that has every volume attached.
type plane struct {
	volume.ControlPlane
	n *node
	// unreported is what UseAttachment answers.
	unreported error
}

func (n *node) join() *plane {
	p := &plane{n: n}
	n.plane = p
	n.restart()
	return p
}

func (*plane) Node() (*corev1.Node, error) {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "here"}}, nil
}

func (*plane) Attachment(context.Context, string, string) (map[string]string, error) {
	return map[string]string{"lun": "early"}, nil
}

func (p *plane) UseAttachment(context.Context, string, string) (map[string]string, error) {
	equal(p.n.t, p.n.inUse(), "1 true")
	return map[string]string{"lun": "late"}, p.unreported
}

func (*plane) VolumeReleased() {}

func (p *plane) ReportExpansion(_ context.Context, claim *corev1.PersistentVolumeClaim) (*corev1.PersistentVolumeClaim, error) {
	p.n.claims[claim.Name] = claim
	return claim, nil
}

func (n *node) inUse() string {
	names, complete := n.InUse()
	return fmt.Sprint(len(names), complete)
}

func TestAttachedVolumeIsInUseFromBeforeStagingUntilItIsUnstaged(t *testing.T) {
	n, pod := newNode(t), claiming("a", "data")
	plane := n.join()
	n.bind("data", filesystem, once)
	d := n.serve(stages)
	plane.unreported = errors.New("the server is away")
	refused(t, n.setUp(pod), "the server is away")
	equal(t, d.history(), "")
	plane.unreported = nil
	record := filepath.Dir(n.start(pod).HostPath) + "/vol_data.json"
	equal(t, d.published.PublishContext["lun"], "late")

	n.restart()
	equal(t, n.inUse(), "1 true")
	write(t, record, "{")
	equal(t, n.inUse(), "0 false")
	n.register(d)
	d.lies = "unstage"
	refused(t, n.TearDown(t.Context(), "a"), "left")
	equal(t, n.inUse(), "1 true")
	d.lies = ""
	n.finish()
	equal(t, n.inUse(), "0 true")
}

func TestNothingIsAttachedOutsideACluster(t *testing.T) {
	n, d := withClaim(t)
	n.csiDrivers[driverName] = &storagev1.CSIDriver{Spec: storagev1.CSIDriverSpec{AttachRequired: new(true)}}
	refused(t, n.setUp(claiming("a", "data")), "joined a cluster")
	equal(t, d.history(), "")
	n.finish()
}

func storage(size string) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(size)}
}

// resize leaves the claim data as a resizer does for the node, or with no state as one that is done.
func (n *node) resize(from, to string, state corev1.ClaimResourceStatus) {
	claim := n.claims["data"]
	n.volumes["pv-data"].Spec.Capacity, claim.Spec.Resources.Requests = storage(to), storage(to)
	claim.Status.Capacity, claim.Status.AllocatedResources = storage(from), storage(to)
	claim.Status.AllocatedResourceStatuses = map[corev1.ResourceName]corev1.ClaimResourceStatus{corev1.ResourceStorage: state}
}

// growth gives the claim's size, state and conditions.
func (n *node) growth() string {
	claim := n.claims["data"]
	words := []string{claim.Status.Capacity.Storage().String(), string(claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage])}
	for _, c := range claim.Status.Conditions {
		words = append(words, string(c.Type))
	}
	return strings.TrimSpace(strings.Join(words, " "))
}

const (
	expands = csi.NodeServiceCapability_RPC_EXPAND_VOLUME
	pending = corev1.PersistentVolumeClaimNodeResizePending
)

func TestFailedExpansionIsReportedAndRetriedAsCSISays(t *testing.T) {
	for code, want := range map[codes.Code]struct{ claim, calls, remounted string }{
		codes.Internal:           {"1Mi NodeResizeInProgress NodeResizeError", "expand expand", "2Mi"},
		codes.FailedPrecondition: {"1Mi NodeResizeInProgress NodeResizeError", "expand", "2Mi"},
		codes.OutOfRange:         {"1Mi NodeResizeInfeasible NodeResizeError", "expand", "1Mi NodeResizeInfeasible NodeResizeError"},
	} {
		t.Run(code.String(), func(t *testing.T) {
			n, pod := newNode(t), claiming("a", "data")
			n.join()
			n.bind("data", filesystem, once)
			d := n.serve(expands)
			d.expansion = status.Error(code, "no")
			n.resize("1Mi", "2Mi", pending)
			n.start(pod)
			n.Refresh(t.Context(), pod)
			equal(t, n.growth(), want.claim)
			equal(t, d.history(), "publish "+want.calls)
			equal(t, fmt.Sprint(n.events), "[FileSystemResizeFailed]")

			d.expansion = nil
			must(t, n.Unmount(t.Context(), pod.UID))
			n.start(pod)
			equal(t, n.growth(), want.remounted)
			n.finish()
		})
	}
}

func TestSharedVolumeGrowsOnEachNodeOnce(t *testing.T) {
	n, pod := newNode(t), claiming("a", "data")
	n.join()
	n.bind("data", filesystem, corev1.ReadWriteMany)
	n.claims["data"].Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteMany}
	d := n.serve(expands)
	n.resize("1Mi", "1Mi", "")
	n.start(pod)
	n.Refresh(t.Context(), pod)
	equal(t, d.history(), "publish")
	n.resize("2Mi", "2Mi", "")
	n.Refresh(t.Context(), pod)
	n.Refresh(t.Context(), pod)
	equal(t, d.history(), "expand")
	must(t, n.Unmount(t.Context(), pod.UID))
	n.resize("2Mi", "3Mi", pending)
	n.Refresh(t.Context(), pod)
	equal(t, d.history(), "unpublish")
	n.finish()
}

func TestLocalFilesystemGrowsWithItsDevice(t *testing.T) {
	n, pod, disk := newNode(t), claiming("a", "data"), testbed.NewDisk(t, 320<<20)
	n.join()
	n.bindLocal("data", filesystem, disk.Path).Spec.Local.FSType = new("xfs")
	n.start(pod)
	before := n.Filesystems(pod)[0].Stat.Blocks
	n.resize("320Mi", "400Mi", "")
	n.claims["data"].Status.AllocatedResources = nil
	n.Refresh(t.Context(), pod)
	equal(t, n.growth(), "320Mi  NodeResizeError")

	backing := strings.TrimSpace(read(t, "/sys/block/"+filepath.Base(disk.Path)+"/loop/backing_file"))
	must(t, os.Truncate(backing, 400<<20))
	device, err := os.Open(disk.Path)
	must(t, err)
	must(t, errors.Join(unix.IoctlSetInt(int(device.Fd()), unix.LOOP_SET_CAPACITY, 0), device.Close()))
	n.Refresh(t.Context(), pod)
	equal(t, n.growth(), "400Mi")
	equal(t, n.Filesystems(pod)[0].Stat.Blocks > before, true)
	n.finish()
}

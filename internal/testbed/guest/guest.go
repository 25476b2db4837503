// Package guest runs a Debian server under QEMU's software emulation, with systemd,
// udev, multipathd, AppArmor and berth's package. Its callers run inside the test
// bed, so the guest's network reaches only theirs.
// A guest is always stopped from outside, and only one runs at a time.
//
// The guest sees the checkout read-only at its own path. Each guest starts with
// fresh disks, which it keeps from one boot to the next.
package guest

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/guest/wire"
)

const (
	// StateDir is a directory of the guest that is on a disk of its own.
	StateDir = wire.StateDir
	// NVMeDisk is the path of the guest's NVMe drive with 4 KiB sectors.
	NVMeDisk = wire.NVMeDisk
	// MultipathDisk is the path of its SCSI disk with two paths.
	MultipathDisk = wire.MultipathDisk
	// VirtioDisk is the path of its disk with no serial.
	VirtioDisk = wire.VirtioDisk
	// Host is the address at which the guest reaches the test bed's loopback interface.
	Host = wire.Gateway

	// smallVariable, if set, gives the guest one processor and one NUMA node.
	smallVariable = "BERTH_GUEST_SMALL"

	bootTime = 15 * time.Minute
	// turn is how long a test that boots again and again keeps other guests waiting.
	turn = 9 * time.Minute
)

// Guest is one virtual machine, on or off.
type Guest struct {
	dir       string
	lock      *os.File
	turnBegan time.Time
	disks     []*Disk
	forwards  []string
	// multipathDisks counts those that were ever plugged in.
	multipathDisks uint64

	qemu    *exec.Cmd
	exited  chan struct{}
	monitor *monitor

	consoleMu sync.Mutex
	console   strings.Builder
}

func built(name string) string { return filepath.Join(testbed.Checkout(), "bin", "guest", name) }

// New returns a guest that is off, with its files in dir. It waits until no
// other guest of this checkout has its turn.
func New(dir string) (*Guest, error) { return newFrom(dir, built(installedImage), "qcow2") }

// newFrom returns a guest whose root disk starts as a copy of image.
func newFrom(dir, image, format string) (*Guest, error) {
	if !testbed.Isolated() {
		return nil, errors.New("a guest starts only inside the test bed: call testbed.Main")
	}
	if _, err := os.Stat(image); err != nil {
		return nil, fmt.Errorf("%w: run make guest", err)
	}
	lock, err := os.OpenFile(built("lock"), os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return nil, err
	}
	g := &Guest{dir: dir, lock: lock}
	if err = errors.Join(g.awaitTurn(), os.Mkdir(g.path("shared"), 0o755), g.makeDisks(image, format)); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return g, nil
}

// awaitTurn takes the lock. After a long turn it first lets in a guest that waits.
func (g *Guest) awaitTurn() (err error) {
	lock := int(g.lock.Fd())
	if !g.turnBegan.IsZero() {
		if time.Since(g.turnBegan) < turn {
			return nil
		}
		err = unix.Flock(lock, unix.LOCK_UN)
		time.Sleep(time.Second)
	}
	if unix.Flock(lock, unix.LOCK_EX|unix.LOCK_NB) != nil {
		fmt.Fprintln(os.Stderr, "guest: waiting for another guest to stop")
		err = unix.Flock(lock, unix.LOCK_EX)
	}
	g.turnBegan = time.Now()
	return err
}

func (g *Guest) path(name string) string { return filepath.Join(g.dir, name) }

// Boot turns the guest on, and returns once it takes commands.
func (g *Guest) Boot() error {
	if err := g.awaitTurn(); err != nil {
		return err
	}
	qemu := exec.Command("nice", append([]string{"-n", "2", built("qemu/run"), "qemu-system-x86_64"}, g.arguments()...)...)
	console, writer := io.Pipe()
	qemu.Stdout, qemu.Stderr = writer, writer
	if err := qemu.Start(); err != nil {
		return err
	}
	exited, ready := make(chan struct{}), make(chan bool, 1)
	g.qemu, g.exited = qemu, exited
	go func() { writer.CloseWithError(qemu.Wait()) }()
	go func() { g.record(console, ready, qemu.Process); close(exited) }()
	select {
	case ok := <-ready:
		if ok {
			var err error
			g.monitor, err = dialMonitor(g.path("qmp"))
			return err
		}
	case <-exited:
	case <-time.After(bootTime):
	}
	g.CutPower()
	return fmt.Errorf("the guest did not boot:\n%s", g.Console())
}

// record keeps the console's lines, and says whether the boot succeeded.
// It ends a guest whose kernel has panicked, so that nothing waits for it.
func (g *Guest) record(console io.Reader, ready chan<- bool, qemu *os.Process) {
	for lines := bufio.NewScanner(console); lines.Scan(); {
		line := lines.Text()
		g.consoleMu.Lock()
		g.console.WriteString(line + "\n")
		g.consoleMu.Unlock()
		if strings.Contains(line, "Kernel panic") {
			_ = qemu.Kill() // It may have ended already.
		}
		if ok := strings.Contains(line, wire.Ready); ok || strings.Contains(line, wire.Failed) {
			select {
			case ready <- ok:
			default:
			}
		}
	}
}

// Console returns what the kernel, init and QEMU have printed, over all boots.
func (g *Guest) Console() string {
	g.consoleMu.Lock()
	defer g.consoleMu.Unlock()
	return g.console.String()
}

// CutPower kills QEMU, so that whatever the guest had not sent to a disk is lost.
func (g *Guest) CutPower() {
	if g.qemu == nil {
		return
	}
	_ = g.qemu.Process.Kill() // It may have ended already.
	<-g.exited
	if g.monitor != nil {
		g.monitor.conn.Close()
	}
	g.qemu, g.monitor = nil, nil
}

// Shutdown presses the power button, and waits until the guest has turned itself off.
func (g *Guest) Shutdown() error {
	defer g.CutPower()
	if _, err := g.monitor.call("system_powerdown", "{}"); err != nil {
		return err
	}
	before := len(g.Console())
	select {
	case <-g.exited:
	case <-time.After(bootTime):
	}
	if console := g.Console()[before:]; !strings.Contains(console, "Power down") {
		return fmt.Errorf("the guest did not shut down:\n%s", console)
	}
	return nil
}

// Close cuts the power, and lets the next guest start.
func (g *Guest) Close() error {
	g.CutPower()
	return g.lock.Close()
}

// Share copies a file of the host to the guest, and returns its path there.
func (g *Guest) Share(path string) (string, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	name := filepath.Base(path)
	return filepath.Join(wire.SharedDir, name), os.WriteFile(filepath.Join(g.path("shared"), name), data, 0o755)
}

// Forward makes a TCP port of the running guest answer at the same port of the
// test bed's loopback interface, from now on.
func (g *Guest) Forward(port int) error {
	g.forwards = append(g.forwards, forward(port))
	return g.monitor.human("hostfwd_add net " + forward(port))
}

func forward(port int) string { return fmt.Sprintf("tcp:127.0.0.1:%d-:%d", port, port) }

func (g *Guest) arguments() []string {
	network := "user,id=net,ipv6=off,hostfwd=" + strings.Join(append([]string{forward(wire.Port)}, g.forwards...), ",hostfwd=")
	args := strings.Fields(`-nodefaults -no-user-config -no-reboot -display none -serial stdio
		-machine pc -accel tcg,thread=multi,tb-size=256 -cpu Westmere -m 4G
		-device virtio-net-pci,netdev=net,romfile= -device virtio-scsi-pci,id=scsi0 -device virtio-scsi-pci,id=scsi1`)
	// On a busy host, each of two processors spins while the other waits for its turn.
	if os.Getenv(smallVariable) == "" {
		args = append(args, strings.Fields(`-smp 2,sockets=2
			-object memory-backend-ram,id=ram0,size=2G -numa node,nodeid=0,cpus=0,memdev=ram0
			-object memory-backend-ram,id=ram1,size=2G -numa node,nodeid=1,cpus=1,memdev=ram1`)...)
	}
	args = append(args,
		"-L", built("qemu/usr/share/qemu"), "-L", built("qemu/usr/share/seabios"),
		"-kernel", built("kernel"), "-initrd", built("initrd"),
		// With norandmaps, QEMU translates a program once, and not at each run.
		"-append", "console=ttyS0 loglevel=4 norandmaps mitigations=off init_on_alloc=0 cryptomgr.notests nosoftlockup no_timer_check tsc=reliable "+
			"net.ifnames=0 systemd.show_status=error systemd.default_timeout_start_sec=600 systemd.default_device_timeout_sec=600 "+
			wire.Marker+" "+wire.CheckoutParameter+testbed.Checkout(),
		"-qmp", "unix:"+g.path("qmp")+",server=on,wait=off", "-netdev", network,
		"-drive", "if=none,id=root,format=qcow2,cache=unsafe,discard=unmap,file="+g.path(rootFile), "-device", "virtio-blk-pci,drive=root",
		"-virtfs", "local,mount_tag=checkout,security_model=none,readonly=on,path="+testbed.Checkout(),
		"-virtfs", "local,mount_tag=shared,security_model=none,path="+g.path("shared"),
	)
	for _, d := range g.disks {
		args = append(args, "-blockdev", encode(d.backend()))
		for _, device := range d.devices() {
			args = append(args, "-device", encode(device))
		}
	}
	return args
}

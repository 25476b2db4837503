// Package fuse lets a container with no privilege mount FUSE filesystems. The device plugin gives the
// container a stand-in for fusermount and a socket, at which a Service has each request carried out.
// The Service holds no descriptor of any mount, and never waits for a daemon.
package fuse

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/keylock"
	"berth.io/berth/internal/base/logonce"
	"berth.io/berth/internal/driver/fuse/record"
	"berth.io/berth/internal/driver/fuse/wire"
)

// programName is the stand-in, which is also the mounter.
const programName = "berth-fusermount"

// FindProgram looks beside this program, and then in PATH.
func FindProgram() (string, error) {
	if self, err := os.Executable(); err == nil && files.Exists(filepath.Dir(self), programName) {
		return filepath.Join(filepath.Dir(self), programName), nil
	}
	path, err := command.Find(programName)
	if err != nil {
		return "", fmt.Errorf("%s is missing; install it beside berth", programName)
	}
	return path, nil
}

// Config configures a Service.
type Config struct {
	KubeletDir string
	NodeID     string
	// Enabled lets containers mount. Without it, what they have mounted is still listed and cleared away.
	Enabled bool
	// Pods, if set, lists the node's pods as an API server has them.
	Pods func(context.Context) ([]*corev1.Pod, error)
	Log  *slog.Logger
}

var errTurnedOff = errors.New("the FUSE helper is turned off on this node")

// Service is a node's FUSE helper.
type Service struct {
	config  Config
	dir     string
	records record.Dir
	// pods lets each pod have one mounter at a time.
	pods keylock.Locks[string]
	// probes lets each mount have one probe at a time. hung has those whose probe has outstayed its patience.
	probes keylock.Locks[record.Mount]
	hung   sync.Map
	// recorded is woken when the records may have changed.
	recorded chan struct{}
}

// New touches nothing. Mounts works at once, and in any process.
func New(config Config) (_ *Service, err error) {
	if config.KubeletDir, err = filepath.Abs(config.KubeletDir); err != nil {
		return nil, err
	}
	dir := filepath.Join(config.KubeletDir, "plugins", v1alpha1.FuseDriverName)
	return &Service{config: config, dir: dir, records: record.Dir(filepath.Join(dir, "mounts")), recorded: make(chan struct{}, 1)}, nil
}

func (s *Service) podsDir() string   { return filepath.Join(s.config.KubeletDir, "pods") }
func (s *Service) socketDir() string { return filepath.Join(s.dir, "containers") }
func (s *Service) standIn() string   { return filepath.Join(s.dir, "fusermount") }

// Install puts the stand-in where the runtime can mount it, and returns what each container is to have.
// With an error, it may still return the stand-in of an earlier run.
func (s *Service) Install() (mounts []*pluginapi.Mount, err error) {
	if !s.config.Enabled {
		return nil, nil
	}
	if err = s.copyStandIn(); err != nil && !files.Exists(s.standIn()) {
		return nil, err
	}
	mounts = []*pluginapi.Mount{{HostPath: s.socketDir(), ContainerPath: wire.ContainerDir, ReadOnly: true}}
	// libfuse has one of these compiled in, and the other libraries find them in PATH.
	for _, path := range []string{"/bin/fusermount", "/bin/fusermount3", "/usr/bin/fusermount", "/usr/bin/fusermount3"} {
		mounts = append(mounts, &pluginapi.Mount{HostPath: s.standIn(), ContainerPath: path, ReadOnly: true})
	}
	return mounts, err
}

func (s *Service) copyStandIn() error {
	program, err := FindProgram()
	if err != nil {
		return err
	}
	if err := s.makeDirs(); err != nil {
		return err
	}
	wanted, err := os.ReadFile(program)
	if err != nil {
		return err
	}
	if present, _ := os.ReadFile(s.standIn()); bytes.Equal(present, wanted) {
		return nil
	}
	// Running containers keep the file that they have.
	return durable.WriteFile(s.standIn(), wanted, 0o555)
}

// makeDirs keeps the node's other users from the socket, which any user of a container must reach.
func (s *Service) makeDirs() error {
	if err := os.MkdirAll(string(s.records), 0o700); err != nil {
		return err
	}
	return errors.Join(os.Chmod(s.dir, 0o700), files.MakeDirs(s.socketDir(), 0o755))
}

// Run serves containers and the kubelet until ctx ends. It outlasts every failure, such as a full
// disk, since the node's volumes must not depend on it.
func (s *Service) Run(ctx context.Context) {
	var group sync.WaitGroup
	defer group.Wait()
	group.Go(func() { s.reap(ctx) })
	group.Go(func() { s.persist(ctx, s.serveVolumes) })
	group.Go(func() { s.persist(ctx, s.serveContainers) })
	if s.config.Pods != nil {
		group.Go(func() { async.Every(ctx, overduePoll, func() { s.freeOverdue(ctx) }) })
	}
}

func (s *Service) persist(ctx context.Context, serve func(context.Context) error) {
	var failures logonce.Filter
	async.Every(ctx, 5*time.Second, func() {
		err := s.makeDirs()
		if err == nil {
			err = serve(ctx)
		}
		if ctx.Err() == nil && failures.Fresh(err) {
			s.config.Log.Error("cannot serve FUSE mounts; retrying", "error", err)
		}
	})
}

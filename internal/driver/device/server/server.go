// Package server offers one resource to a kubelet over the device plugin API:
// it owns the socket, the registration and the stream of device lists. It never
// looks at a device; its Config says what the resource is.
package server

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/model/podspec"
)

// maxRequest fits a request that names every device of the longest list.
const maxRequest = 4 * MaxListSize

// Config describes a resource. Its functions are called concurrently.
type Config struct {
	// Resource is the name that pods put in their limits.
	Resource string
	// Dir is the kubelet's device plugin directory.
	Dir string
	// Socket is the file name to listen on in Dir. The default is the resource's SocketName.
	Socket string
	// Allocate says how one container gets these devices, all of which are
	// listed as Healthy. The kubelet repeats calls.
	Allocate func(ctx context.Context, ids []string) (*pluginapi.ContainerAllocateResponse, error)
	// PreStart, if set, runs before every start of a container that holds these
	// devices, whether or not they are still listed.
	PreStart func(ctx context.Context, ids []string) error
	// Prefer, if set, picks size of the available devices, mustInclude among them.
	Prefer func(available, mustInclude []string, size int) []string
	Log    *slog.Logger
}

// Server is the device plugin of one resource. It can serve again after Stop.
type Server struct {
	pluginapi.UnimplementedDevicePluginServer
	config Config
	log    *slog.Logger

	// spare replaces Config.Socket once a kubelet has refused that name.
	spare atomic.Pointer[string]

	listMu sync.Mutex
	list   *list

	// lifecycle orders Start, Serve and Stop. While a keeper runs, the endpoint is its alone.
	lifecycle sync.Mutex
	endpoint  *endpoint
	keeper    *keeper
}

// New returns a server with no devices, which does nothing until Start or Serve.
func New(config Config) *Server {
	config.Socket = cmp.Or(config.Socket, SocketName(config.Resource))
	return &Server{
		config: config,
		log:    cmp.Or(config.Log, slog.Default()).With("resource", config.Resource),
		list:   &list{replaced: make(chan struct{})},
	}
}

// Start listens on the plugin's socket, and tells no kubelet.
func (s *Server) Start() error {
	s.lifecycle.Lock()
	defer s.lifecycle.Unlock()
	if s.keeper != nil || s.endpoint != nil {
		return nil
	}
	return s.listen()
}

// Serve listens, registers with the kubelet if one is there, and returns. Until
// Stop, it does both again whenever a kubelet appears or deletes the socket.
func (s *Server) Serve() error {
	s.lifecycle.Lock()
	defer s.lifecycle.Unlock()
	if s.keeper != nil {
		return nil
	}
	if err := podspec.CheckResourceName(s.config.Resource); err != nil {
		return err
	}
	keeper, err := startKeeper(s)
	if err != nil {
		s.stopListening()
		return fmt.Errorf("offer %s: %w", s.config.Resource, err)
	}
	s.keeper = keeper
	return nil
}

// Stop removes the socket, and waits for every call and goroutine to end.
func (s *Server) Stop() error {
	s.lifecycle.Lock()
	defer s.lifecycle.Unlock()
	var err error
	if s.keeper != nil {
		err = s.keeper.stop()
		s.keeper = nil
	}
	s.stopListening()
	return err
}

// endpoint is one life of the plugin's socket.
type endpoint struct {
	file fs.FileInfo
	// stop waits for the calls under way.
	stop func()
}

func (s *Server) socketName() string {
	if spare := s.spare.Load(); spare != nil {
		return *spare
	}
	return s.config.Socket
}

func (s *Server) socketPath() string { return filepath.Join(s.config.Dir, s.socketName()) }

// listen replaces the endpoint. Old connections end first, because upstream's
// kubelet refuses a socket that it is still connected to.
func (s *Server) listen() error {
	s.stopListening()
	listener, err := socket.Listen(s.socketPath())
	if err != nil {
		return err
	}
	file, err := os.Lstat(s.socketPath())
	if err != nil {
		return errors.Join(err, listener.Close())
	}
	rpc := grpc.NewServer(grpc.WaitForHandlers(true), grpc.MaxRecvMsgSize(maxRequest))
	pluginapi.RegisterDevicePluginServer(rpc, s)
	s.endpoint = &endpoint{file, async.Start(context.Background(), func(ctx context.Context) {
		if err := socket.ServeGRPC(ctx, rpc, listener); err != nil {
			s.log.Error("Device plugin socket failed", "error", err)
		}
	})}
	return nil
}

func (s *Server) stopListening() {
	if s.endpoint != nil {
		s.endpoint.stop()
		s.endpoint = nil
	}
}

// SocketName returns a file name that is the resource's alone, and is short
// enough for upstream's kubelet to dial in its stock directory.
func SocketName(resource string) string {
	_, name, _ := strings.Cut(resource, "/")
	sum := sha256.Sum256([]byte(resource))
	return fmt.Sprintf("berth-%.20s-%x.sock", name, sum[:5])
}

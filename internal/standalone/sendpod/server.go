// Package sendpod serves the SendPod protocol: it checks callers and requests,
// and hands sound ones on. It never stores a pod. SendPod runs code as root, so
// it listens on TCP only when asked, and there wants a client certificate.
package sendpod

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"k8s.io/client-go/util/cert"

	"berth.io/berth/api/podconfig"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/node/control"
)

// maxMessage is far above maxYAML, so that most oversized requests are told why.
const maxMessage = 64 << 20

// ErrNotOwner means that an object belongs to another source.
var ErrNotOwner = errors.New("belongs to another source")

// Handler makes a change durable, or changes nothing and says why.
type Handler func(context.Context, Request) error

// Serve answers on a root-only socket at path, and on TCP if that has an address,
// until ctx ends.
func Serve(ctx context.Context, path string, tcp TCP, handle Handler) error {
	servers, ctx := errgroup.WithContext(ctx)
	serve := func(listen func() (net.Listener, error), options ...grpc.ServerOption) {
		servers.Go(func() error {
			listener, err := listen()
			if err != nil {
				return err
			}
			return socket.ServeGRPC(ctx, newServer(service{handle: handle}, options), listener)
		})
	}
	credentials, err := tcp.credentials()
	if err != nil {
		return err
	}
	serve(func() (net.Listener, error) { return socket.Listen(path) })
	if tcp.Address != "" {
		serve(func() (net.Listener, error) { return net.Listen("tcp", tcp.hostPort()) }, grpc.Creds(credentials))
	}
	return servers.Wait()
}

func newServer(s service, options []grpc.ServerOption) *grpc.Server {
	server := grpc.NewServer(append(options,
		grpc.MaxRecvMsgSize(maxMessage), grpc.WaitForHandlers(true), grpc.UnknownServiceHandler(s.anyPackage),
		grpc.ForceServerCodecV2(codec{encoding.GetCodecV2(protocodec.Name)}),
	)...)
	podconfig.RegisterPodConfigurationServer(server, s)
	return server
}

// codec turns bytes that are no PodInfo into one with no operation, which gRPC
// would otherwise report as the server's own fault.
type codec struct{ encoding.CodecV2 }

func (c codec) Unmarshal(data mem.BufferSlice, message any) error {
	if c.CodecV2.Unmarshal(data, message) != nil {
		message.(*podconfig.PodInfo).Operation = -1
	}
	return nil
}

type service struct {
	podconfig.UnimplementedPodConfigurationServer
	handle Handler
}

func (s service) SendPod(ctx context.Context, info *podconfig.PodInfo) (*podconfig.Empty, error) {
	request, err := parse(info)
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	err = s.handle(ctx, request)
	_, located := errors.AsType[*manifest.Error](err)
	_, bad := errors.AsType[control.InputError](err)
	switch {
	case err == nil:
		return new(podconfig.Empty), nil
	case errors.Is(err, ErrNotOwner):
		return nil, status.Error(codes.PermissionDenied, err.Error())
	case located || bad:
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	return nil, status.Error(codes.Internal, err.Error())
}

// anyPackage serves clients whose copy of the protocol has another package name.
func (s service) anyPackage(_ any, stream grpc.ServerStream) error {
	const route = "PodConfiguration/SendPod"
	if method, _ := grpc.MethodFromServerStream(stream); method != "/"+route && !strings.HasSuffix(method, "."+route) {
		return status.Errorf(codes.Unimplemented, "unknown method %s", method)
	}
	info := new(podconfig.PodInfo)
	if err := stream.RecvMsg(info); err != nil {
		return err
	}
	reply, err := s.SendPod(stream.Context(), info)
	if err != nil {
		return err
	}
	return stream.SendMsg(reply)
}

// Port is the one that existing clients use.
const Port = "20150"

// TCP says whether and how to listen on the network. The zero value does not.
type TCP struct {
	// Address is host:port, or a host alone for Port.
	Address string
	// CertFile, KeyFile and ClientCAFile are in PEM.
	CertFile, KeyFile, ClientCAFile string
	// Insecure waives TLS, and lets anyone who can connect run code as root.
	Insecure bool
}

// Check says what is wrong with the settings, in terms of their flags.
func (t TCP) Check() error {
	_, err := t.credentials()
	return err
}

func (t TCP) hostPort() string {
	if _, _, err := net.SplitHostPort(t.Address); err != nil {
		return net.JoinHostPort(strings.Trim(t.Address, "[]"), Port)
	}
	return t.Address
}

func (t TCP) credentials() (credentials.TransportCredentials, error) {
	switch files := t.CertFile + t.KeyFile + t.ClientCAFile; {
	case t.Address == "" && (files != "" || t.Insecure):
		return nil, errors.New("the other --sendpod flags need --sendpod-listen")
	case t.Insecure && files != "":
		return nil, errors.New("--sendpod-insecure uses no certificate; remove it, or the certificates")
	case t.Address == "" || t.Insecure:
		return insecure.NewCredentials(), nil
	case t.CertFile == "" || t.KeyFile == "" || t.ClientCAFile == "":
		return nil, errors.New("SendPod runs code as root, so --sendpod-listen needs --sendpod-cert, --sendpod-key and --sendpod-client-ca, or else --sendpod-insecure")
	}
	if _, err := t.readFiles(nil); err != nil {
		return nil, err
	}
	return credentials.NewTLS(&tls.Config{GetConfigForClient: t.readFiles}), nil
}

// readFiles runs for each connection, so renewed certificates need no restart.
func (t TCP) readFiles(*tls.ClientHelloInfo) (*tls.Config, error) {
	own, err := tls.LoadX509KeyPair(t.CertFile, t.KeyFile)
	if err != nil {
		return nil, fmt.Errorf("--sendpod-cert and --sendpod-key: %w", err)
	}
	clients, err := cert.NewPool(t.ClientCAFile)
	if err != nil {
		return nil, fmt.Errorf("--sendpod-client-ca: %w", err)
	}
	return &tls.Config{Certificates: []tls.Certificate{own}, ClientCAs: clients, ClientAuth: tls.RequireAndVerifyClientCert}, nil
}

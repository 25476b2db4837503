package compat_test

import (
	"context"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"berth.io/berth/api/podconfig"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

// services returns, for each socket under a root, the services that it serves.
func services() map[string][]protoreflect.FullName {
	return map[string][]protoreflect.FullName{
		"sendpod.sock":                                   {"kubelet.PodConfiguration"},
		"kubelet/pod-resources/kubelet.sock":             {"v1.PodResourcesLister"},
		"kubelet/device-plugins/kubelet.sock":            {"v1beta1.Registration"},
		"kubelet/device-plugins/berth-fuse.sock":         {"v1beta1.DevicePlugin"},
		"kubelet/plugins/csi.berth.io/csi.sock":          {"csi.v1.Identity", "csi.v1.Controller", "csi.v1.Node"},
		"kubelet/plugins/dra.berth.io/dra.sock":          {"k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin", "v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth"},
		"kubelet/plugins_registry/csi.berth.io-reg.sock": {"pluginregistration.Registration"},
		"kubelet/plugins_registry/dra.berth.io-reg.sock": {"pluginregistration.Registration"},
	}
}

func TestGRPCRoutesAreKept(t *testing.T) {
	b, s := berthnode.New(t).Start(), surface{}
	for path, names := range services() {
		testbed.Eventually(t, func() error {
			conn, err := socket.Dial(t.Context(), filepath.Join(b.Root, path))
			if err != nil {
				return err
			}
			return conn.Close()
		})
		s.addRoutes(t, b.Root, path, names...)
	}
	s.addMessages(podconfig.File_podconfig_proto)
	hold(t, "grpc", s)
}

// addRoutes calls each method of the services, and records those that are served.
func (s surface) addRoutes(t *testing.T, root, path string, services ...protoreflect.FullName) {
	conn := must(socket.GRPC(filepath.Join(root, path)))
	defer conn.Close()
	for _, name := range services {
		service, err := protoregistry.GlobalFiles.FindDescriptorByName(name)
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		for methods, i := service.(protoreflect.ServiceDescriptor).Methods(), 0; i < methods.Len(); i++ {
			if route := "/" + string(name) + "/" + string(methods.Get(i).Name()); served(t, conn, route) {
				s.add(path, "serves %s", route)
			}
		}
	}
}

func served(t *testing.T, conn *grpc.ClientConn, route string) bool {
	code := call(t, conn, route, "")
	if code == codes.InvalidArgument {
		// CSI wants a volume's name before it says whether it has the method.
		code = call(t, conn, route, "absent")
	}
	return code != codes.Unimplemented
}

// call sends a request that has only its first field.
func call(t *testing.T, conn *grpc.ClientConn, route, first string) codes.Code {
	// A stream may have nothing to say. A refusal never takes that long.
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
	defer cancel()
	stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, route, grpc.WaitForReady(true))
	check(t, err)
	check(t, stream.SendMsg(wrapperspb.String(first)))
	return status.Code(stream.RecvMsg(new(emptypb.Empty)))
}

func (s surface) addMessages(file protoreflect.FileDescriptor) surface {
	for messages, i := file.Messages(), 0; i < messages.Len(); i++ {
		s.add(string(messages.Get(i).FullName()), "is a message")
		for fields, j := messages.Get(i).Fields(), 0; j < fields.Len(); j++ {
			field := fields.Get(j)
			s.add(string(field.FullName()), "is %v %v number %d", field.Cardinality(), field.Kind(), field.Number())
		}
	}
	return s
}

type sendPod struct {
	podconfig.UnimplementedPodConfigurationServer
}

func (sendPod) SendPod(context.Context, *podconfig.PodInfo) (*podconfig.Empty, error) {
	return nil, status.Error(codes.InvalidArgument, "it is empty")
}

func TestABreakOfGRPCIsCaught(t *testing.T) {
	describe := func(service podconfig.PodConfigurationServer) surface {
		root, server, s := t.TempDir(), grpc.NewServer(), surface{}
		podconfig.RegisterPodConfigurationServer(server, service)
		listener := must(socket.Listen(filepath.Join(root, "s")))
		go func() { _ = server.Serve(listener) }() // It ends with Stop.
		defer server.Stop()
		s.addRoutes(t, root, "s", "kubelet.PodConfiguration")
		return s
	}
	with, without := describe(sendPod{}), describe(podconfig.UnimplementedPodConfigurationServer{})
	wantBreak(t, "dropping a method", with, without, "s is gone")
	wantBreak(t, "adding a method", without, with, "")

	file := protodesc.ToFileDescriptorProto(podconfig.File_podconfig_proto)
	messages := func() surface { return surface{}.addMessages(must(protodesc.NewFile(file, nil))) }
	before := messages()
	info := file.MessageType[slices.IndexFunc(file.MessageType, func(m *descriptorpb.DescriptorProto) bool { return m.GetName() == "PodInfo" })]
	info.Field = append(info.Field, &descriptorpb.FieldDescriptorProto{Name: new("More"), Number: new(int32(8)), Type: info.Field[0].Type})
	wantBreak(t, "adding a field", before, messages(), "")
	info.Field[0].Number = new(int32(9))
	wantBreak(t, "renumbering a field", before, messages(), "kubelet.PodInfo.Yaml no longer")
}

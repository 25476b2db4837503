package cri

import (
	"context"
	"encoding/json"
	"fmt"

	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/fieldmaskpb"
)

// containerd serves its own API on its CRI socket. That does two things which CRI
// cannot: it takes mount options, and it leaves a command's streams to the caller.

// IsContainerd reports whether a runtime of that Name serves containerd's own API.
func IsContainerd(name string) bool { return name == "containerd" }

// inCRINamespace addresses calls to the containers that containerd made for CRI.
func inCRINamespace(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "containerd-namespace", "k8s.io")
}

// object is a part of an OCI specification. It keeps the fields that berth does not know.
type object map[string]json.RawMessage

// ociSpec is the specification from which a container starts.
type ociSpec struct {
	typeURL string
	fields  object
}

func (r *Runtime) readSpec(ctx context.Context, id string) (ociSpec, error) {
	reply, err := call(inCRINamespace(ctx), containersapi.NewContainersClient(r.conn).Get, &containersapi.GetContainerRequest{ID: id})
	stored := reply.GetContainer().GetSpec()
	spec := ociSpec{typeURL: stored.GetTypeUrl()}
	if err == nil {
		err = json.Unmarshal(stored.GetValue(), &spec.fields)
	}
	if err != nil {
		return spec, fmt.Errorf("read the container's OCI specification: %w", err)
	}
	return spec, nil
}

func (r *Runtime) writeSpec(ctx context.Context, id string, spec ociSpec) error {
	text, err := json.Marshal(spec.fields)
	if err == nil {
		_, err = change(inCRINamespace(ctx), containersapi.NewContainersClient(r.conn).Update, &containersapi.UpdateContainerRequest{
			Container:  &containersapi.Container{ID: id, Spec: &anypb.Any{TypeUrl: spec.typeURL, Value: text}},
			UpdateMask: &fieldmaskpb.FieldMask{Paths: []string{"spec"}},
		})
	}
	if err != nil {
		return fmt.Errorf("write the container's OCI specification: %w", err)
	}
	return nil
}

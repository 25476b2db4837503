package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"k8s.io/apimachinery/pkg/util/uuid"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/archive"
)

// Export calls read with a volume of the root of config, as a stream. That ends with io.EOF only if the export has succeeded.
func Export(ctx context.Context, config storage.Config, request control.ExportRequest, read func(io.Reader) error) error {
	stream, err := control.Export.Open(ctx, config.Root, request)
	if err == nil {
		defer stream.Close()
		return read(stream)
	}
	return orLocally(ctx, config, err, func(core *storage.Engine) error {
		from, to := io.Pipe()
		defer async.Start(ctx, func(ctx context.Context) { to.CloseWithError(export(ctx, core, request, interruptible{to, from})) })()
		defer from.Close()
		return read(from)
	})
}

// interruptible is the writing end of a pipe, which Close interrupts without making the stream seem to have ended.
type interruptible struct {
	io.Writer
	io.Closer
}

func export(ctx context.Context, core *storage.Engine, request control.ExportRequest, to io.WriteCloser) error {
	subject, names := "volume "+request.Volume, []string(nil)
	if request.Volume == "" {
		subject = map[bool]string{false: "claim ", true: "snapshot "}[request.Snapshot] + request.Namespace + "/" + request.Name
	}
	for _, v := range core.View().Records() {
		named := request.Volume == "" && v.ClaimNamespace == request.Namespace && v.ClaimName == request.Name && v.IsSnapshot() == request.Snapshot
		if v.State == model.VolumeReady && v.Of == "" && (named || v.Name == request.Volume) {
			names = append(names, v.Name)
		}
	}
	switch {
	case len(names) == 0:
		return control.BadInput(fmt.Errorf("this node has no data of %s; berth volumes lists what it has", subject))
	case len(names) > 1:
		return control.BadInput(fmt.Errorf("several volumes are recorded for %s; name one: volume/%s", subject, strings.Join(names, " or volume/")))
	}
	if err := core.Volumes.Export(ctx, names[0], request.WithFreeBlocks, to); err != nil {
		return classify(fmt.Errorf("export %s: %w", subject, err))
	}
	return nil
}

// OpenImport reads an export's header, and returns the request with what that adds to it.
func OpenImport(request control.ImportRequest, stream io.Reader) (control.ImportRequest, *archive.Reader, error) {
	from, err := archive.NewReader(stream)
	if err != nil {
		return request, nil, classify(err)
	}
	request.Namespace, request.Claim, request.Class = cmp.Or(request.Namespace, from.Namespace, "default"), cmp.Or(request.Claim, from.Claim), cmp.Or(request.Class, from.Class)
	if request.Claim == "" {
		return request, nil, control.BadInput(errors.New("the export names no claim; give the name of the one to make"))
	}
	return request, from, nil
}

// ImportVolume is volumes.Manager's Import, with its errors as a command reports them.
func (a *Agent) ImportVolume(ctx context.Context, demand placement.Demand, from *archive.Reader, stream io.Closer) (model.Volume, error) {
	v, err := a.Volumes.Import(ctx, demand, from, stream)
	if errors.Is(err, model.ErrConflict) {
		return v, control.BadInput(err)
	}
	return v, classify(err)
}

// importOrphan makes a volume on a cluster's node. It has no objects until an administrator's repair has made them.
func (a *Agent) importOrphan(ctx context.Context, request control.ImportRequest, stream io.ReadCloser) (string, error) {
	if !a.config.Clustered {
		return "", control.BadInput(errors.New("--pool is for a cluster's node; on one machine, --class chooses the pool"))
	}
	request, from, err := OpenImport(request, stream)
	switch {
	case err != nil:
		return "", err
	case request.Class == "":
		return "", control.BadInput(errors.New("the export names no StorageClass; give --class"))
	case a.View().Pool(request.Pool) == nil:
		return "", control.BadInput(fmt.Errorf("this node has no pool %q", request.Pool))
	}
	demand, err := from.Fit(placement.Demand{
		Name: "pvc-" + string(uuid.NewUUID()), ClaimNamespace: request.Namespace, ClaimName: request.Claim, Class: request.Class,
		Pool: request.Pool, FSType: from.FSType, Encrypted: from.Encrypted,
	})
	if err != nil {
		return "", err
	}
	v, err := a.ImportVolume(ctx, demand, from, stream)
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("volume %s is imported for claim %s; run kubectl berth check --repair, and only then make that claim", v.Name, v.Binding()), nil
}

// Clustered says whether the last agent on a root was a cluster's.
func Clustered(root string) bool { return files.Exists(clusterMark(root)) }

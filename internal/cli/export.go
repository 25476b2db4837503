package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
	"golang.org/x/term"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/archive"
)

func (a *app) exportCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "export CLAIM",
		Short: "Write a volume to a file or a pipe",
		Long: `Write one moment of a claim's volume, less its holes, as a stream that berth volume
import reads. Its pod may be running. CLAIM may also be snapshot/NAME for a
VolumeSnapshot, or volume/NAME. In a cluster, run this in the agent of the volume's node.`,
		Example: "  berth volume export data -f data.berth\n  berth volume export data | ssh other berth volume import",
		Args:    cobra.ExactArgs(1),
	}
	var request control.ExportRequest
	path := cmd.Flags().StringP("filename", "f", "-", "the `file` to make, which must not exist, or - for standard output")
	cmd.Flags().StringVarP(&request.Namespace, "namespace", "n", metav1.NamespaceDefault, "the claim's `namespace`")
	cmd.Flags().BoolVar(&request.WithFreeBlocks, "with-free-blocks", false, "send a filesystem's free blocks even if they may hold what a disk had before")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if volume, byVolume := strings.CutPrefix(args[0], "volume/"); byVolume {
			request.Volume = volume
		} else {
			request.Name, request.Snapshot = strings.CutPrefix(args[0], "snapshot/")
		}
		if err := refuseInPlugin(cmd); err != nil {
			return err
		}
		if request.Volume+request.Name == "" {
			return badInput("name the claim to export")
		}
		write := func(to io.Writer) error { return a.export(cmd.Context(), request, to) }
		if *path != "-" {
			return writeNewFile(*path, write)
		}
		if isTerminal(a.stdout) {
			return badInput("an export is not written to a terminal; give -f FILE, or a pipe")
		}
		return write(a.stdout)
	}
	return cmd
}

func isTerminal(stream any) bool {
	file, isFile := stream.(*os.File)
	return isFile && term.IsTerminal(int(file.Fd()))
}

// refuseInPlugin keeps kubectl berth from acting on the machine that it happens to run on.
func refuseInPlugin(cmd *cobra.Command) error {
	if new(clusterAccess).wanted(cmd) {
		return badInput("in a cluster, run this in the agent of the volume's node: kubectl exec -i --namespace berth-system AGENT-POD -- berth volume %s", cmd.Name())
	}
	return nil
}

// export checks the stream as it passes it on.
func (a *app) export(ctx context.Context, request control.ExportRequest, to io.Writer) error {
	err := agent.Export(ctx, storage.Config{Root: a.root, Log: a.progressLog()}, request, func(stream io.Reader) error {
		// A write to a pipe that nobody reads cannot be interrupted.
		done := make(chan error, 1)
		go func() { done <- relay(stream, to, a.newProgressBar()) }()
		select {
		case err := <-done:
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	})
	if err != nil && ctx.Err() != nil {
		return errors.New("interrupted; the export is not whole")
	}
	return err
}

func relay(stream io.Reader, to io.Writer, bar *progressBar) error {
	defer bar.end()
	from, err := archive.NewReader(io.TeeReader(stream, to))
	if err != nil {
		return err
	}
	if err := from.Each(func(_ []byte, offset int64) error { bar.show("exporting", offset, from.SizeBytes); return nil }); err != nil {
		return err
	}
	// Only a file or a device can be synced.
	if file, isFile := to.(*os.File); isFile {
		if err := file.Sync(); err != nil && !errors.Is(err, unix.EINVAL) {
			return err
		}
	}
	bar.show("exporting", from.SizeBytes, from.SizeBytes)
	return nil
}

// writeNewFile gives a file its name only once write has succeeded, and replaces none.
func writeNewFile(path string, write func(io.Writer) error) error {
	if _, err := os.Lstat(path); err == nil || path == "" {
		return badInput("-f takes a file that does not exist yet, and not %q", path)
	}
	draft, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+".*.partial")
	if err != nil {
		return control.BadInput(err)
	}
	defer os.Remove(draft.Name())
	if err := errors.Join(write(draft), draft.Close()); err != nil {
		return err
	}
	err = unix.Renameat2(unix.AT_FDCWD, draft.Name(), unix.AT_FDCWD, path, unix.RENAME_NOREPLACE)
	if errors.Is(err, unix.EINVAL) { // NFS and FUSE cannot do that.
		if err = fs.ErrExist; !files.Exists(path) {
			err = os.Rename(draft.Name(), path)
		}
	}
	if err != nil {
		return files.PathError("create", path, err)
	}
	return durable.SyncDir(filepath.Dir(path))
}

func (a *app) importCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "import [CLAIM]",
		Short: "Make a new claim from an export",
		Long: `Read what berth volume export has written, and make a new claim with that content.
By default it has the name, namespace and StorageClass of the claim that was exported.
A stream that is cut short or damaged leaves nothing, and no claim is ever overwritten.

In a cluster, run this with --pool in the agent of the node that is to have the volume.
kubectl berth check --repair then gives the volume to the next claim of its name.`,
		Example: "  berth volume import -f data.berth\n  ssh old berth volume export data | berth volume import copy --class fast",
		Args:    cobra.MaximumNArgs(1),
	}
	var request control.ImportRequest
	path := cmd.Flags().StringP("filename", "f", "-", "the `file` to read, or - for standard input")
	cmd.Flags().StringVarP(&request.Namespace, "namespace", "n", "", "the claim's `namespace` (default: the export's)")
	cmd.Flags().StringVar(&request.Class, "class", "", "the claim's StorageClass, by its `name` (default: the export's)")
	cmd.Flags().StringVar(&request.Pool, "pool", "", "on a cluster's node, the `pool` that gets the volume")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		request.Claim = cmp.Or(args...)
		if err := cmp.Or(refuseInPlugin(cmd), checkName("CLAIM", cmp.Or(request.Claim, "a")),
			checkName("--namespace", cmp.Or(request.Namespace, "a")), checkName("--class", cmp.Or(request.Class, "a"))); err != nil {
			return err
		}
		from := a.stdin
		if *path != "-" {
			file, err := os.Open(*path)
			if err != nil {
				return control.BadInput(err)
			}
			defer file.Close()
			from = file
		}
		if isTerminal(from) {
			return badInput("an export is not read from a terminal; give -f FILE, or a pipe")
		}
		return a.importVolume(cmd.Context(), request, from)
	}
	return cmd
}

func (a *app) importVolume(ctx context.Context, request control.ImportRequest, from io.Reader) error {
	route := control.Import
	if request.Pool == "" {
		if route = routes.Import; agent.Clustered(a.root) {
			return badInput("%s belongs to a cluster; give --pool", a.root)
		}
		if _, err := a.stateOnceStarted(ctx); err != nil {
			return err
		}
	}
	defer a.ifSlow("importing; berth jobs shows how far it has come")()
	done, err := route.Send(ctx, a.root, request, from)
	switch {
	case err == nil:
		fmt.Fprintln(a.stdout, printable(done))
	case ctx.Err() != nil:
		return errors.New("interrupted; unless the import had ended, it is undone")
	}
	return err
}

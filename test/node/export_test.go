package node_test

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

// awaitVolumes waits until the node has that many volumes and snapshots, in any state.
func awaitVolumes(t *testing.T, b *berthnode.Berth, want int) {
	t.Helper()
	testbed.Eventually(t, func() error {
		if volumes := berthnode.Items[model.Volume](b, "volumes"); len(volumes) != want {
			return fmt.Errorf("the volumes are %+v, want %d", volumes, want)
		}
		return nil
	})
}

func TestExportsAndImports(t *testing.T) {
	b, dir := berthnode.New(t).Start(), t.TempDir()
	b.Apply(claim("db", "256Mi") + counter("db") + filePool("small", b.Root+"/small", "16Mi") + class("small", "small", "reclaimPolicy: Delete"))
	b.Shell("db", "head -c 3000000 /dev/urandom > /data/blob; md5sum /data/blob > /data/sum; sync /data/blob /data/sum")
	file := filepath.Join(dir, "db.berth")
	b.Must("volume", "export", "db", "-f", file)
	stillCounts(t, b, "db")
	text, err := os.ReadFile(file)
	check(t, err)
	stream := string(text)
	if len(stream) > 8<<20 {
		t.Errorf("3 MB of data take %d bytes", len(stream))
	}
	awaitVolumes(t, b, 1)

	importing := func(stream string, args ...string) berthnode.Result {
		return b.Run(stream, append([]string{"volume", "import"}, args...)...)
	}
	fails(t, b.Run("", "volume", "export", "db", "-f", file), 2, "does not exist yet")
	fails(t, b.Run("", "volume", "export", "none", "-f", filepath.Join(dir, "none")), 2, "no data of claim default/none")
	terminal, err := os.OpenFile("/dev/ptmx", os.O_RDWR|syscall.O_NOCTTY, 0)
	check(t, err)
	defer terminal.Close()
	shown := b.Command("volume", "export", "db")
	shown.Stdout = terminal
	testbed.WantError(t, shown.Run(), "exit status 2")
	fails(t, importing(stream), 2, "never overwritten")
	fails(t, importing("", "copy"), 2, "empty")
	fails(t, importing(strings.Repeat("text ", 1<<20), "copy"), 2, "does not begin")
	fails(t, importing(stream[:len(stream)/2], "copy"), 2, "cut short")
	fails(t, importing(stream[:len(stream)-1], "copy"), 2, "cut short")
	fails(t, importing(stream[:len(stream)/2]+string([]byte{^stream[len(stream)/2]})+stream[len(stream)/2+1:], "copy"), 2, "damaged")
	fails(t, importing(stream+stream, "copy"), 2, "follows its end")
	fails(t, importing(stream, "copy", "--class", "none"), 2, `"none" does not exist`)
	fails(t, importing(stream, "copy", "--class", "small"), 1, "missing")
	fails(t, importing(stream, "copy", "--pool", "default"), 2, "cluster")
	fails(t, importing(stream, "../copy"), 2, "CLAIM")
	equal(t, "the volumes", len(berthnode.Items[model.Volume](b, "volumes")), 1)

	// An import that is interrupted, or cancelled, while it waits for more leaves nothing.
	for _, how := range []string{"interrupted", "cancelled"} {
		cmd := b.Command("volume", "import", "copy")
		input, err := cmd.StdinPipe()
		check(t, err)
		check(t, cmd.Start())
		_, err = io.WriteString(input, stream[:len(stream)/2])
		check(t, err)
		if id := jobOf(t, b, model.JobRestore, "default/copy"); how == "cancelled" {
			b.Must("jobs", "cancel", id)
		} else {
			check(t, cmd.Process.Signal(os.Interrupt))
		}
		testbed.WantError(t, cmd.Wait(), "exit status 1")
		awaitVolumes(t, b, 1)
	}

	// An export that nobody reads holds up no pod, and can be cancelled.
	stalled := b.Command("volume", "export", "db")
	output, err := stalled.StdoutPipe()
	check(t, err)
	check(t, stalled.Start())
	_, err = output.Read(make([]byte, 1))
	check(t, err)
	stillCounts(t, b, "db")
	b.Must("jobs", "cancel", jobOf(t, b, model.JobExport, "default/db"))
	_, err = io.Copy(io.Discard, output)
	check(t, err)
	testbed.WantError(t, stalled.Wait(), "exit status 1")
	awaitVolumes(t, b, 1)

	// The claim's own manifest may say what the export does not.
	fails(t, importing(stream, "copy"), 0)
	fails(t, b.Run(strings.Replace(claim("copy", "200Mi"), "ReadWriteOnce", "ReadWriteMany", 1), "apply", "-f", "-"), 2, "accessModes")
	b.Apply(strings.Replace(claim("copy", "200Mi"), "ReadWriteOnce", "ReadOnlyMany", 1) +
		usingClaim("reader", "copy", `md5sum -c /data/sum && awk '$1 != NR {exit 1}' /data/log && ! touch /data/new`, once))
	b.AwaitPod("reader", inPhase(corev1.PodSucceeded))
	fails(t, b.Run(claim("copy", "256Mi"), "apply", "-f", "-"), 2, "accessModes")

	// A node that dies in an export leaves no file, and erases its snapshot when it starts again.
	b.Detach()
	b.Env = []string{failpoint.Variable + "=" + string(failpoint.ExportCaptured)}
	b.Start()
	b.Env = nil
	fails(t, b.Run("", "volume", "export", "db", "-f", filepath.Join(dir, "killed")), 1, "answer")
	b.Kill()
	left, err := os.ReadDir(dir)
	check(t, err)
	equal(t, "the files", len(left), 1)
	b.Start().AwaitPod("db", podspec.Ready)
	awaitVolumes(t, b, 2)

	// A snapshot is exported under its claim's name, and needs no running berth.
	b.Apply(snapshotOf("monday", "db"))
	b.Stop()
	stream = b.Must("volume", "export", "snapshot/monday")
	contains(t, b.Start().MustWith(stream, "volume", "import", "-n", "staging"), "claim staging/db imported")
}

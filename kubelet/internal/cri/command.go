package cri

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/anypb"

	"berth.io/berth/internal/base/files"
)

// containerd's streaming server ends a command's input as soon as the command closes
// either output, as "cat >file" does, and stalls on input that is left unread. So
// commands with no terminal are run through its task API, on pipes of the kubelet's.

const (
	processType = "types.containerd.io/opencontainers/runtime-spec/1/Process"
	// endTimeout bounds the removal of a command from a runtime that may be down.
	endTimeout = 10 * time.Second
)

// Command is a process to run in a container, with no terminal.
type Command struct {
	ContainerID string
	Argv        []string
	// Stdin may be nil. If reading it fails, the process is killed, and never told that its input is complete.
	Stdin io.Reader
	// Stdout and Stderr may be nil. The process goes on if writing to them fails.
	Stdout, Stderr io.Writer
}

// execution is one Command in containerd. Its directory holds its pipes, and is the record of it.
type execution struct {
	tasks              tasksapi.TasksClient
	container, id, dir string
}

func (r *Runtime) execution(container, id string) execution {
	return execution{tasksapi.NewTasksClient(r.conn), container, id, filepath.Join(r.commandDir(), container+"."+id)}
}

// commandDir is under the kubelet's directory, which the runtime sees, unless containerd could not parse that as a URL.
func (r *Runtime) commandDir() string {
	if _, err := url.Parse(r.owner); err != nil {
		return fmt.Sprintf("/run/berth-exec-%08x", crc32.ChecksumIEEE([]byte(r.owner)))
	}
	return filepath.Join(r.owner, "exec")
}

// Exec runs a command in containerd, and returns its status once all of its output has
// been written. It leaves a read of Stdin pending, which the caller must end. The end
// of ctx says that nobody is listening: the command goes on, and its output is not waited for.
func (r *Runtime) Exec(ctx context.Context, c Command) (status int, err error) {
	process, err := r.processSpec(ctx, c)
	if err != nil {
		return 0, err
	}
	e := r.execution(c.ContainerID, rand.Text())
	life, cancel := context.WithCancel(inCRINamespace(context.WithoutCancel(ctx)))
	defer cancel()
	defer func() { _ = e.end(life) }() // The next kubelet removes what stays.
	request := &tasksapi.ExecProcessRequest{ContainerID: e.container, ExecID: e.id, Spec: process}
	outputs, err := e.makePipes(request, c.Stdin != nil)
	closeOutputs := sync.OnceFunc(func() {
		for _, pipe := range outputs {
			_ = pipe.Close() // It was only read.
		}
	})
	defer closeOutputs()
	if err == nil {
		_, err = change(life, e.tasks.Exec, request)
	}
	if err == nil {
		_, err = change(life, e.tasks.Start, &tasksapi.StartRequest{ContainerID: e.container, ExecID: e.id})
	}
	if err != nil {
		return 0, fmt.Errorf("start %q: %w", c.Argv, err)
	}

	running, fail := context.WithCancelCause(life)
	defer fail(nil)
	if c.Stdin != nil {
		go func() {
			if err := e.feed(running, request.Stdin, c.Stdin); err != nil {
				fail(fmt.Errorf("pass on the input: %w", err))
			}
		}()
	}
	var copies errgroup.Group
	for i, to := range []io.Writer{c.Stdout, c.Stderr} {
		copies.Go(func() error { return drain(cmp.Or(to, io.Discard), outputs[i]) })
	}
	exit, err := e.tasks.Wait(running, &tasksapi.WaitRequest{ContainerID: e.container, ExecID: e.id})
	if err != nil {
		closeOutputs()
		_ = copies.Wait() // The closing made them fail.
		return 0, cmp.Or(context.Cause(running), fmt.Errorf("wait for %q: %w", c.Argv, plain(err)))
	}
	defer context.AfterFunc(ctx, closeOutputs)()
	return int(exit.ExitStatus), copies.Wait()
}

// processSpec gives the command the user, variables and privileges of its container.
func (r *Runtime) processSpec(ctx context.Context, c Command) (*anypb.Any, error) {
	spec, err := r.readSpec(ctx, c.ContainerID)
	if err != nil {
		return nil, err
	}
	var process object
	if err := json.Unmarshal(spec.fields["process"], &process); err != nil || process == nil {
		return nil, errors.Join(errors.New("the container's OCI specification has no process"), err)
	}
	delete(process, "terminal")
	if process["args"], err = json.Marshal(c.Argv); err != nil {
		return nil, err
	}
	text, err := json.Marshal(process)
	return &anypb.Any{TypeUrl: processType, Value: text}, err
}

// makePipes names them in the request, and opens those of the two outputs.
func (e execution) makePipes(request *tasksapi.ExecProcessRequest, input bool) (outputs []*os.File, err error) {
	if err := os.MkdirAll(e.dir, 0o700); err != nil {
		return nil, err
	}
	pipe := func(name string) string {
		path := filepath.Join(e.dir, name)
		err = cmp.Or(err, files.PathError("mkfifo", path, unix.Mkfifo(path, 0o600)))
		return path
	}
	if request.Stdout, request.Stderr = pipe("stdout"), pipe("stderr"); input {
		request.Stdin = pipe("stdin")
	}
	if err != nil {
		return nil, err
	}
	for _, path := range []string{request.Stdout, request.Stderr} {
		output, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
		if err != nil {
			return outputs, err
		}
		outputs = append(outputs, output)
	}
	return outputs, nil
}

// drain copies an output, and keeps the process from blocking once nobody takes it.
func drain(to io.Writer, output io.Reader) error {
	_, err := io.Copy(to, output)
	if err != nil {
		_, _ = io.Copy(io.Discard, output)
	}
	return err
}

// feed copies the input, and drops what the process leaves unread. The shim holds
// the pipe open too, so the process sees an end only when feed asks for one.
func (e execution) feed(ctx context.Context, path string, input io.Reader) error {
	pipe, err := os.OpenFile(path, os.O_WRONLY|unix.O_NONBLOCK, 0)
	for errors.Is(err, unix.ENXIO) && ctx.Err() == nil { // The shim opens its end in the background.
		time.Sleep(time.Millisecond)
		pipe, err = os.OpenFile(path, os.O_WRONLY|unix.O_NONBLOCK, 0)
	}
	if err != nil {
		return err
	}
	defer pipe.Close()
	defer context.AfterFunc(ctx, func() { _ = pipe.Close() })()
	if _, err = io.Copy(pipe, input); errors.Is(err, unix.EPIPE) {
		_, _ = io.Copy(io.Discard, input)
		return nil
	} else if err != nil {
		return err
	}
	_, err = change(ctx, e.tasks.CloseIO, &tasksapi.CloseIORequest{ContainerID: e.container, ExecID: e.id, Stdin: true})
	return ignoreGone(err)
}

// end kills the process if it runs, and removes it.
func (e execution) end(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, endTimeout)
	defer cancel()
	if _, err := e.tasks.Kill(ctx, &tasksapi.KillRequest{ContainerID: e.container, ExecID: e.id, Signal: uint32(unix.SIGKILL)}); err == nil {
		_, _ = e.tasks.Wait(ctx, &tasksapi.WaitRequest{ContainerID: e.container, ExecID: e.id}) // The removal fails if it still runs.
	}
	if _, err := e.tasks.DeleteProcess(ctx, &tasksapi.DeleteProcessRequest{ContainerID: e.container, ExecID: e.id}); ignoreGone(plain(err)) != nil {
		return plain(err)
	}
	return os.RemoveAll(e.dir)
}

// EndCommands kills those that an earlier kubelet left, which would wait on their pipes for ever. Call it before Exec.
func (r *Runtime) EndCommands(ctx context.Context) error {
	left, err := files.Names(r.commandDir())
	var ends errgroup.Group
	for _, name := range left {
		if container, id, ok := strings.Cut(name, "."); ok && id != "" {
			ends.Go(func() error { return r.execution(container, id).end(inCRINamespace(ctx)) })
		}
	}
	return errors.Join(files.IgnoreMissing(err), ends.Wait())
}

package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone"
	"berth.io/berth/internal/standalone/store"
)

// logStreams copies the log of every run of every container to one writer.
type logStreams struct {
	node *standalone.Node
	// labelled says that lines need their container's name, since there are several.
	labelled bool
	pods     map[types.UID]*podStreams

	writing sync.Mutex
	out     io.Writer
}

type podStreams struct {
	containers map[string]*containerStream
	copying    sync.WaitGroup
}

type containerStream struct {
	// next is the first run that is not being copied yet.
	next int64
	// copied is closed once the run before that has been.
	copied chan struct{}
}

func newLogStreams(out io.Writer, node *standalone.Node, set *manifest.Set) *logStreams {
	containers := 0
	for _, d := range set.Documents {
		for _, pod := range standalone.PodsOf(d.Object) {
			containers += len(pod.Spec.InitContainers) + len(pod.Spec.Containers)
		}
	}
	return &logStreams{node: node, labelled: containers > 1, pods: map[types.UID]*podStreams{}, out: out}
}

// follow starts copying as containers start. The function that it returns stops
// that, once the logs of the pods that have ended are complete.
func (s *logStreams) follow(ctx context.Context) (stop func()) {
	ctx = context.WithoutCancel(ctx) // A container that is being stopped still has things to say.
	end := async.Start(ctx, func(following context.Context) {
		for {
			objects, outdated := s.node.Watch()
			s.open(ctx, objects)
			select {
			case <-outdated:
			case <-following.Done():
				return
			}
		}
	})
	return func() {
		end()
		objects, _ := s.node.Watch()
		s.open(ctx, objects)
		for _, pod := range store.List[*corev1.Pod](objects) {
			if podspec.Ended(pod) {
				s.pods[pod.UID].copying.Wait()
			}
		}
	}
}

// wait returns once every log has ended.
func (s *logStreams) wait() {
	for _, pod := range s.pods {
		pod.copying.Wait()
	}
}

func (s *logStreams) open(ctx context.Context, objects store.Objects) {
	for _, pod := range store.List[*corev1.Pod](objects) {
		if s.pods[pod.UID] == nil {
			s.pods[pod.UID] = &podStreams{containers: map[string]*containerStream{}}
		}
		for _, status := range podspec.ContainerStatuses(pod) {
			if status.ContainerID != "" {
				s.openRuns(ctx, pod, status)
			}
		}
	}
}

func (s *logStreams) openRuns(ctx context.Context, pod *corev1.Pod, status corev1.ContainerStatus) {
	streams := s.pods[pod.UID]
	if streams.containers[status.Name] == nil {
		streams.containers[status.Name] = new(containerStream)
	}
	container := control.Container{Kubelet: kubeletdir.Dir(s.node.KubeletDir()), Namespace: pod.Namespace, Pod: pod.Name, Name: status.Name}
	for stream := streams.containers[status.Name]; stream.next <= int64(status.RestartCount); stream.next++ {
		log, err := container.Log(ctx, control.LogOptions{Follow: true, Attempt: new(stream.next)})
		if err != nil {
			continue // The run has been removed, with its pod or to make space for later ones.
		}
		earlier, copied := stream.copied, make(chan struct{})
		stream.copied = copied
		streams.copying.Go(func() {
			defer close(copied)
			defer log.Close()
			if earlier != nil {
				<-earlier
			}
			s.copy(container, log)
		})
	}
}

func (s *logStreams) copy(container control.Container, log io.Reader) {
	label := ""
	if s.labelled {
		label = fmt.Sprintf("[%s/%s] ", container.Pod, container.Name)
	}
	for lines := bufio.NewReaderSize(log, 64<<10); ; {
		line, err := lines.ReadSlice('\n')
		s.writing.Lock()
		if len(line) > 0 {
			fmt.Fprintf(s.out, "%s%s", label, line)
			if s.labelled && err != nil {
				fmt.Fprintln(s.out)
			}
		}
		s.writing.Unlock()
		if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
			return
		}
	}
}

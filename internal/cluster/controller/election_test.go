package controller

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
)

// leaseServer keeps one Lease, and lists all the writes that reach it.
type leaseServer struct {
	sync.Mutex
	holder string
	writes []string
}

const rival = "a rival"

func (s *leaseServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.Lock()
	defer s.Unlock()
	body, _ := io.ReadAll(r.Body)
	w.Header().Set("Content-Type", runtime.ContentTypeJSON)
	var lease coordinationv1.Lease
	switch {
	case !strings.Contains(r.URL.Path, "/leases"):
		s.writes = append(s.writes, "volume")
		_, _ = w.Write(body)
		return
	case r.Method != http.MethodGet && s.holder == rival:
		w.WriteHeader(http.StatusConflict)
		return
	case r.Method != http.MethodGet:
		if err := runtime.DecodeInto(scheme.Codecs.UniversalDeserializer(), body, &lease); err != nil {
			panic(err)
		}
		if s.holder = *lease.Spec.HolderIdentity; s.holder == "" {
			s.writes = append(s.writes, "release")
		}
	}
	lease.Name, lease.Namespace, lease.Spec.HolderIdentity, lease.Spec.LeaseDurationSeconds = LeaseName, "n", &s.holder, new(int32(15))
	_ = scheme.Codecs.LegacyCodec(coordinationv1.SchemeGroupVersion).Encode(&lease, w)
}

// elect runs lead as the leader, and returns the writes that were made and the election's result.
// Its write does not heed the end of its context, as that of a group of Volumes does not.
func elect(ctx context.Context, t *testing.T, lead func(term context.Context, c *controller, s *leaseServer, write func(context.Context) error)) (string, error) {
	s := new(leaseServer)
	server := httptest.NewServer(s)
	defer server.Close()
	client, err := kube.New(&rest.Config{Host: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	c := &controller{election: newElection(Config{Client: client, Namespace: "n"})}
	err = c.election.run(ctx, func(term context.Context) {
		c.leading.Store(true)
		lead(term, c, s, func(ctx context.Context) error {
			_, err := client.Volumes.Create(context.WithoutCancel(ctx), &v1alpha1.Volume{ObjectMeta: metav1.ObjectMeta{Name: "v"}})
			return err
		})
	})
	s.Lock()
	defer s.Unlock()
	return strings.Join(s.writes, " "), err
}

func TestALeaderThatStopsFinishesItsWritesBeforeItGivesUpTheLease(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	writes, err := elect(ctx, t, func(term context.Context, _ *controller, _ *leaseServer, write func(context.Context) error) {
		stop()
		<-term.Done()
		if err := write(term); err != nil {
			t.Error(err)
		}
	})
	if writes != "volume release" || err != nil {
		t.Errorf("it wrote %q and ended with %v", writes, err)
	}
}

func TestALeaderThatSeesARivalWritesNothingMore(t *testing.T) {
	writes, err := elect(t.Context(), t, func(term context.Context, _ *controller, s *leaseServer, write func(context.Context) error) {
		s.Lock()
		s.holder = rival
		s.Unlock()
		<-term.Done()
		if write(term) == nil {
			t.Error("a write succeeded")
		}
	})
	if writes != "" || err == nil || !strings.Contains(err.Error(), `lost the lead to "a rival"`) {
		t.Errorf("it wrote %q and ended with %v", writes, err)
	}
}

func TestALeaderThatWasPausedWritesNothingMoreEvenWithinACall(t *testing.T) {
	writes, err := elect(t.Context(), t, func(term context.Context, c *controller, _ *leaseServer, write func(context.Context) error) {
		_, err := c.standBy(t.Context(), &spec.CreateVolumeRequest{}, nil, func(call context.Context, _ any) (any, error) {
			// A renewal that is in flight may undo this, so it is repeated.
			for c.election.fence().Err() == nil {
				c.election.renewed.Store(new(time.Now().Add(-leaseDuration)))
			}
			return nil, write(call)
		})
		if !errors.Is(err, errExpired) || !errors.Is(write(term), errExpired) {
			t.Errorf("the call in flight ended with %v", err)
		}
		if _, err := c.standBy(t.Context(), &spec.DeleteVolumeRequest{}, nil, nil); !errors.Is(err, errNotLeading) {
			t.Errorf("a new call ended with %v", err)
		}
		<-term.Done()
	})
	if writes != "" || !errors.Is(err, errExpired) {
		t.Errorf("it wrote %q and ended with %v", writes, err)
	}
}

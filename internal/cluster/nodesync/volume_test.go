package nodesync

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
)

// unchanging serves one Volume, and finds nothing new in any write of it.
func unchanging(v v1alpha1.Volume) http.HandlerFunc {
	v.TypeMeta = metav1.TypeMeta{APIVersion: v1alpha1.GroupVersion.String(), Kind: "Volume"}
	list := v1alpha1.VolumeList{TypeMeta: metav1.TypeMeta{APIVersion: v.APIVersion, Kind: "VolumeList"}, Items: []v1alpha1.Volume{v}}
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		switch query := r.URL.Query(); {
		case r.Method == http.MethodPut:
			_ = json.NewEncoder(w).Encode(v)
		case query.Has("sendInitialEvents"):
			w.WriteHeader(http.StatusBadRequest) // The client then lists.
		case query.Has("watch"):
			<-r.Context().Done()
		default:
			_ = json.NewEncoder(w).Encode(list)
		}
	}
}

func TestAStatusThatTheServerFindsUnchangedHoldsNoWorker(t *testing.T) {
	server := httptest.NewServer(unchanging(v1alpha1.Volume{ObjectMeta: metav1.ObjectMeta{Name: "v", ResourceVersion: "1"}}))
	defer server.Close()
	client, err := kube.New(&rest.Config{Host: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	var tasks sync.WaitGroup
	defer tasks.Wait()
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	a := &adapter{Config: Config{Client: client}, volumes: client.Volumes.Cache(kube.CacheOptions[*v1alpha1.Volume]{})}
	if err := kube.Follow(ctx, &tasks, a.volumes); err != nil {
		t.Fatal(err)
	}
	seen := a.volumes.Get("v")
	v := seen.DeepCopy()
	v.Status.UnitBytes = 1
	if err := a.record(ctx, seen, v); err != nil {
		t.Error(err)
	}
}

package kube

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/testbed"
)

func volumeJSON(name, node string) string {
	return fmt.Sprintf(`{"apiVersion": "berth.io/v1alpha1", "kind": "Volume",
		"metadata": {"name": %q, "resourceVersion": "1", "labels": {"node": %q}, "managedFields": [{"manager": "m"}]}}`, name, node)
}

func writeList(w http.ResponseWriter, next string, items ...string) {
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprintf(w, `{"apiVersion": "berth.io/v1alpha1", "kind": "VolumeList", "metadata": {"resourceVersion": "1", "continue": %q}, "items": [%s]}`, next, strings.Join(items, ","))
}

func TestAWriteNamesTheVeryObjectThatWasRead(t *testing.T) {
	bodies := make(chan string, 1)
	volumes := clientOf(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		bodies <- string(body)
		w.WriteHeader(http.StatusNotFound)
	}).Volumes
	read := &v1alpha1.Volume{ObjectMeta: metav1.ObjectMeta{Name: "v", UID: "first", ResourceVersion: "7"}}
	wantSent := func(parts ...string) {
		t.Helper()
		body := <-bodies
		for _, part := range parts {
			if !strings.Contains(body, part) {
				t.Errorf("%s lacks %s", body, part)
			}
		}
	}
	testbed.Check(t, volumes.Delete(t.Context(), read))
	wantSent(`"preconditions":{"uid":"first"}`)
	testbed.Check(t, volumes.ForceDelete(t.Context(), read))
	wantSent(`"preconditions":{"uid":"first"}`, `"gracePeriodSeconds":0`)
	testbed.WantError(t, volumes.Annotate(t.Context(), read, "k", ""), "could not find")
	wantSent(`"resourceVersion":"7"`, `"k":null`)
}

func TestOnlyNotFoundMeansThatAnObjectIsAbsent(t *testing.T) {
	for code, failure := range map[int]string{http.StatusNotFound: "", http.StatusForbidden: "volumes", http.StatusInternalServerError: "volumes"} {
		found, err := clientOf(t, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(code) }).Volumes.Find(t.Context(), "v")
		testbed.WantError(t, err, failure)
		testbed.WantEqual(t, "the object", found, nil)
	}
}

func TestAListIsWholeOrFails(t *testing.T) {
	volumes := clientOf(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.FormValue("continue") == "":
			writeList(w, "more", volumeJSON("a", "n"))
		case r.FormValue("labelSelector") == "node=n":
			writeList(w, "", volumeJSON("b", "n"))
		default:
			w.WriteHeader(http.StatusInternalServerError)
		}
	}).Volumes
	if got, err := volumes.Labelled("node=n").Map(t.Context()); len(got) != 2 || got["b"] == nil || err != nil {
		t.Errorf("got %v, %v", got, err)
	}
	if got, err := volumes.List(t.Context()); got != nil || err == nil {
		t.Errorf("without its second page, the list is %v, %v", got, err)
	}
}

func TestACacheFollowsChangesAndNeverStartsFromAReplicasOldState(t *testing.T) {
	events := make(chan string, 1)
	client := clientOf(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.FormValue("sendInitialEvents") != "":
			w.WriteHeader(http.StatusBadRequest)
		case r.FormValue("watch") == "":
			testbed.WantEqual(t, "the list's resourceVersion", r.FormValue("resourceVersion"), "")
			writeList(w, "", volumeJSON("v", "first"))
		default:
			w.Header().Set("Content-Type", "application/json")
			for r.Context().Err() == nil {
				_ = http.NewResponseController(w).Flush()
				select {
				case event := <-events:
					fmt.Fprintln(w, event)
				case <-r.Context().Done():
				}
			}
		}
	})
	cache := client.Volumes.Cache(CacheOptions[*v1alpha1.Volume]{Index: func(v *v1alpha1.Volume) []string { return []string{v.Labels["node"]} }})
	var tasks sync.WaitGroup
	t.Cleanup(tasks.Wait)
	testbed.Check(t, Follow(t.Context(), &tasks, cache))
	if got := cache.Indexed("first"); len(got) != 1 || got[0].ManagedFields != nil {
		t.Errorf("the cache starts with %v", got)
	}
	gone := func(v *v1alpha1.Volume) bool { return v == nil }
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if v, err := cache.Await(ended, "v", gone); v == nil || err == nil {
		t.Errorf("a wait that was given up returned %v, %v", v, err)
	}

	events <- `{"type": "MODIFIED", "object": ` + volumeJSON("v", "second") + "}"
	_, err := cache.Await(t.Context(), "v", func(v *v1alpha1.Volume) bool { return v.Labels["node"] == "second" })
	testbed.Check(t, err)
	testbed.WantEqual(t, "the index", [2]int{len(cache.Indexed("first")), len(cache.Indexed("second"))}, [2]int{0, 1})
	events <- `{"type": "DELETED", "object": ` + volumeJSON("v", "second") + "}"
	_, err = cache.Await(t.Context(), "v", gone)
	testbed.Check(t, err)
}

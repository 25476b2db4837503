package images_test

import (
	"context"
	"errors"
	"slices"
	"testing"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/kubelet/internal/images"
)

// runtime holds images whose names are their ids. None has a digest yet, as in the middle of a pull.
type runtime struct {
	images.Runtime
	ids []string
}

func (r *runtime) ImageID(_ context.Context, name string) (string, error) {
	if slices.Contains(r.ids, name) {
		return name, nil
	}
	return "", nil
}

func (r *runtime) Images(context.Context) (all []*runtimeapi.Image, _ error) {
	for _, id := range r.ids {
		all = append(all, &runtimeapi.Image{Id: id})
	}
	return all, nil
}

func TestAPullThatHasNotEndedWellOpensItsImageToNobody(t *testing.T) {
	r, dir := &runtime{ids: []string{"loaded"}}, t.TempDir()
	open := func() *images.Access {
		access, err := images.OpenAccess(t.Context(), dir, images.Pulled{Dir: t.TempDir(), Runtime: r}, nil)
		if err != nil {
			t.Fatal(err)
		}
		return access
	}
	wantOpen := func(when string, access *images.Access, want ...string) {
		t.Helper()
		for _, id := range r.ids {
			if allowed, err := access.Allows(t.Context(), id, nil); err != nil || allowed != slices.Contains(want, id) {
				t.Errorf("%s, a pod with no credentials may use %s: %v, %v", when, id, allowed, err)
			}
		}
	}
	access, auth, broken := open(), &runtimeapi.AuthConfig{Password: "sesame"}, errors.New("broken")
	err := access.Pull(t.Context(), "failed", auth, func() (string, error) {
		r.ids = append(r.ids, "failed")
		wantOpen("during a pull", access, "loaded")
		return "", broken
	})
	if !errors.Is(err, broken) {
		t.Errorf("the pull gave %v", err)
	}
	r.ids = append(r.ids, "loaded later")
	wantOpen("after a failed pull", access, "loaded", "loaded later")

	_ = access.Pull(t.Context(), "cut", auth, func() (string, error) {
		r.ids = append(r.ids, "cut")
		wantOpen("after a crash during a pull", open(), "loaded", "loaded later")
		return "", broken
	})
}

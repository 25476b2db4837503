package node_test

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/random"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

// imageRegistry serves public:1 to all, and private:1 to those who have the password.
type imageRegistry struct {
	host, privateID string
	down            atomic.Bool
}

func newImageRegistry(t *testing.T) *imageRegistry {
	r, images := new(imageRegistry), registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		switch _, password, _ := request.BasicAuth(); {
		case r.down.Load():
			http.NotFound(w, request)
		case password == "sesame" || strings.HasPrefix(request.URL.Path, "/v2/public/"):
			images.ServeHTTP(w, request)
		default:
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		}
	}))
	t.Cleanup(server.Close)
	r.host = server.Listener.Addr().String()
	base, err := tarball.ImageFromPath(testbed.Built(t, "example.tar"), nil)
	check(t, err)
	for _, repository := range []string{"public", "private"} {
		layer, err := random.Layer(16, types.DockerLayer)
		check(t, err)
		image, err := mutate.AppendLayers(base, layer)
		check(t, err)
		tag, err := name.NewTag(r.host + "/" + repository + ":1")
		check(t, err)
		check(t, remote.Write(tag, image, remote.WithAuth(&authn.Basic{Username: "me", Password: "sesame"})))
		id, err := image.ConfigName()
		check(t, err)
		r.privateID = id.String()
	}
	return r
}

// runs says whether a pod in a namespace of its own, with that password in its pull secret, gets the image.
func (r *imageRegistry) runs(b *berthnode.Berth, pod, image, policy, password string) bool {
	manifests := fmt.Sprintf(`---
{apiVersion: v1, kind: Pod, metadata: {name: %s, namespace: %[1]s}, spec: {terminationGracePeriodSeconds: 0, imagePullSecrets: [{name: pull}],
  containers: [{name: main, image: %q, imagePullPolicy: %s, command: [sleep, 1d]}]}}`, pod, image, policy)
	if password != "" {
		manifests += fmt.Sprintf(`
---
{apiVersion: v1, kind: Secret, metadata: {name: pull, namespace: %s}, type: kubernetes.io/dockerconfigjson,
  stringData: {.dockerconfigjson: '{"auths": {"%s": {"username": "me", "password": "%s"}}}'}}`, pod, r.host, password)
	}
	b.MustWith(manifests, "apply", "-f", "-")
	return gotItsImage(b, pod, 0)
}

func gotItsImage(b *berthnode.Berth, pod string, restarts int32) bool {
	started := func(p *corev1.Pod) bool { return status(p).State.Running != nil && status(p).RestartCount >= restarts }
	return started(b.AwaitPod(pod, func(p *corev1.Pod) bool {
		waiting := status(p).State.Waiting
		return started(p) || waiting != nil && strings.Contains(waiting.Reason, "Image")
	}))
}

func TestACachedPrivateImageGoesOnlyToCredentialsThatCouldPullIt(t *testing.T) {
	r, b := newImageRegistry(t), berthnode.New(t).Start()
	private, public := r.host+"/private:1", r.host+"/public:1"
	want := func(runs bool, pod, image, policy, password string) {
		t.Helper()
		equal(t, "whether "+pod+" runs", r.runs(b, pod, image, policy, password), runs)
	}
	want(true, "owner", private, "IfNotPresent", "sesame")
	want(true, "first", public, "IfNotPresent", "")
	want(false, "stranger", private, "IfNotPresent", "")
	want(false, "guesser", private, "IfNotPresent", "wrong")
	want(false, "never", private, "Never", "")
	want(false, "by-id", r.privateID, "Never", "")

	r.down.Store(true)
	b.Detach()
	b.Start()
	want(true, "partner", private, "Never", "sesame")
	want(true, "second", public, "IfNotPresent", "")
	want(true, "archived", berthnode.Image, "Never", "")

	records, err := filepath.Glob(filepath.Join(b.Root, "kubelet", "image-access", "*"))
	check(t, err)
	for _, record := range records {
		check(t, os.Truncate(record, 3))
	}
	want(false, "after-damage", private, "IfNotPresent", "")
	want(true, "archived-after-damage", berthnode.Image, "Never", "")
	r.down.Store(false)
	want(true, "renewed", private, "IfNotPresent", "sesame")
	want(true, "third", public, "IfNotPresent", "")
}

func TestAPulledImageWithNoRecordIsCheckedButKeptByItsPods(t *testing.T) {
	r, b := newImageRegistry(t), berthnode.New(t).Start()
	private, public := r.host+"/private:1", r.host+"/public:1"
	equal(t, "whether the owner runs", r.runs(b, "owner", private, "IfNotPresent", "sesame"), true)
	equal(t, "whether a public image runs", r.runs(b, "first", public, "IfNotPresent", ""), true)
	b.Stop()
	for _, dir := range []string{"image-access", "pulled-images"} {
		check(t, os.RemoveAll(filepath.Join(b.Root, "kubelet", dir)))
	}

	r.down.Store(true)
	b.Start()
	equal(t, "whether the owner runs again", gotItsImage(b, "owner", 1), true)
	r.down.Store(false)
	equal(t, "whether a stranger runs", r.runs(b, "stranger", private, "IfNotPresent", ""), false)
	equal(t, "whether a public image runs with a stale secret", r.runs(b, "second", public, "IfNotPresent", "stale"), true)
}

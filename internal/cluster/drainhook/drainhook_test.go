package drainhook

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/fakeapi"
)

// must is for calls that only a broken test bed fails.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// allowed stands for the code of an eviction that goes through.
const allowed = 0

// cluster has a cordoned node "a", a node "b", and the classes "move" and "stay". The test plays its mover.
type cluster struct {
	*testing.T
	*hook
	ctx context.Context
}

func newCluster(t *testing.T) *cluster {
	h := &hook{Config: Config{Client: fakeapi.New(t), Namespace: "berth", Log: slog.New(slog.DiscardHandler)}, moveWork: kube.NewQueue("move"), trustWork: kube.NewQueue("webhook")}
	c := &cluster{t, h, t.Context()}
	must(h.Client.Nodes.Create(c.ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "a"}, Spec: corev1.NodeSpec{Unschedulable: true}}))
	must(h.Client.Nodes.Create(c.ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "b"}}))
	must(h.Client.Classes.Create(c.ctx, &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "move"}, Parameters: map[string]string{"onDrain": "Move"}}))
	must(h.Client.Classes.Create(c.ctx, &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "stay"}}))
	var tasks sync.WaitGroup
	t.Cleanup(func() {
		h.moveWork.ShutDown()
		h.trustWork.ShutDown()
		tasks.Wait()
	})
	must(0, kube.Follow(c.ctx, &tasks, h.makeCaches()...))
	return c
}

// claim makes one that is bound to a volume on node a.
func (c *cluster) claim(name, class string, owners ...metav1.OwnerReference) {
	meta := metav1.ObjectMeta{Name: "pv-" + name}
	must(c.Client.Volumes.Create(c.ctx, &v1alpha1.Volume{ObjectMeta: meta, Spec: v1alpha1.VolumeSpec{Node: "a"}}))
	must(c.Client.PersistentVolumes.Create(c.ctx, &corev1.PersistentVolume{ObjectMeta: meta, Spec: corev1.PersistentVolumeSpec{
		PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: v1alpha1.CSIDriverName, VolumeHandle: meta.Name}},
	}}))
	must(c.Client.Claims.Create(c.ctx, &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: "n", Name: name, OwnerReferences: owners}, Spec: corev1.PersistentVolumeClaimSpec{StorageClassName: &class, VolumeName: meta.Name},
	}))
}

// pod makes one, in place of any that has the name.
func (c *cluster) pod(name, node string, claims ...string) *corev1.Pod {
	c.remove(name)
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "n", Name: name}, Spec: corev1.PodSpec{NodeName: node}}
	for _, claim := range claims {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}}})
	}
	return must(c.Client.Pods.Create(c.ctx, pod))
}

func (c *cluster) remove(pod string) {
	must(0, c.Client.Pods.Delete(c.ctx, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "n", Name: pod}}))
}

func (c *cluster) editNode(name string, change func(*corev1.Node)) {
	node := must(c.Client.Nodes.Get(c.ctx, name))
	change(node)
	node = must(c.Client.Nodes.Update(c.ctx, node))
	must(c.nodes.Await(c.ctx, name, func(now *corev1.Node) bool { return now.ResourceVersion == node.ResourceVersion }))
}

func uncordon(node *corev1.Node) { node.Spec.Unschedulable = false }
func stay(node *corev1.Node)     { node.Annotations = map[string]string{"berth.io/on-drain": "Stay"} }

func (c *cluster) wantMoves(count int) []*v1alpha1.VolumeMove {
	c.Helper()
	moves := must(c.Client.Moves.List(c.ctx))
	if len(moves) != count {
		c.Fatalf("there are %d moves, want %d", len(moves), count)
	}
	return moves
}

// advance gives the only move, which takes the claim "data" from a to b, a phase. If that is an end, it came so long ago.
func (c *cluster) advance(phase v1alpha1.MovePhase, outcome v1alpha1.MoveOutcome, message string, ago time.Duration) *v1alpha1.VolumeMove {
	move := c.wantMoves(1)[0]
	move.Status = v1alpha1.VolumeMoveStatus{
		Phase: phase, Outcome: outcome, Message: message, SourceNode: "a", Node: "b", TotalBytes: 1 << 30, Progress: "40%",
		Volumes: []v1alpha1.MovingVolume{{Name: "pv-data", ClaimNamespace: "n", ClaimName: "data"}}, Pods: []v1alpha1.MovingPod{{Namespace: "n", Name: "db"}},
	}
	if move.Status.Ended() {
		move.Status.Conditions = []metav1.Condition{{LastTransitionTime: metav1.NewTime(time.Now().Add(-ago))}}
	}
	if outcome == v1alpha1.MoveCommitted {
		must(0, c.Client.Volumes.Edit(c.ctx, "pv-data", func(v *v1alpha1.Volume) { v.Spec.Node, v.Spec.Epoch = "b", 1 }))
	}
	move = must(c.Client.Moves.Update(c.ctx, move))
	return must(c.moves.Await(c.ctx, move.Name, func(now *v1alpha1.VolumeMove) bool { return now != nil && now.ResourceVersion == move.ResourceVersion }))
}

// want evicts a pod, with more fields of the request in JSON, and checks the answer's code and its words.
func (c *cluster) want(pod, fields string, code int32, words ...string) {
	c.Helper()
	if !strings.Contains(fields, `"object"`) {
		fields += `, "object": {}`
	}
	body := fmt.Sprintf(`{"request": {"uid": "7", "subResource": "eviction", "namespace": "n", "name": %q, %s}}`, pod, strings.TrimPrefix(fields, ", "))
	recorder := httptest.NewRecorder()
	c.review(recorder, httptest.NewRequestWithContext(c.ctx, http.MethodPost, "/evictions", strings.NewReader(body)))
	var review admissionv1.AdmissionReview
	must(0, json.Unmarshal(recorder.Body.Bytes(), &review))
	got := review.Response
	right := got.UID == "7" && got.Allowed == (code == allowed) && (got.Allowed || got.Result.Code == code)
	for _, word := range words {
		right = right && strings.Contains(recorder.Body.String(), word)
	}
	if !right {
		c.Errorf("evicting %s with {%s} gave %s, want %d and %q", pod, fields, recorder.Body, code, words)
	}
}

// draining returns a cluster in which the eviction of the pod "db" has made a move.
func draining(t *testing.T) *cluster {
	c := newCluster(t)
	c.claim("data", "move")
	c.pod("db", "a", "data")
	c.want("db", "", http.StatusTooManyRequests, "drain-data-", "claim n/data", "waiting for the controller")
	return c
}

func TestMostEvictionsPassAndMoveNothing(t *testing.T) {
	c := newCluster(t)
	c.claim("data", "move")
	c.claim("logs", "stay")
	c.claim("classless", "deleted")
	c.claim("scratch", "move", metav1.OwnerReference{Kind: "Pod", Controller: new(true)})
	for name, claims := range map[string][]string{"plain": nil, "stays": {"logs", "classless"}, "ephemeral": {"scratch"}, "unbound": {"missing"}} {
		c.pod(name, "a", claims...)
		c.want(name, "", allowed)
	}
	c.want("missing", "", allowed)
	c.pod("db", "a", "data")
	c.want("db", `"dryRun": true`, allowed)
	c.want("db", `"object": {"deleteOptions": {"dryRun": ["All"]}}`, allowed)
	c.want("db", `"object": {"deleteOptions": {"preconditions": {"uid": "an-earlier-pod"}}}`, allowed)
	c.want("db", `"userInfo": {"username": "system:serviceaccount:berth:berth-controller"}`, allowed)
	c.editNode("a", stay)
	c.want("db", "", allowed, "node a keeps claim n/data")
	c.editNode("a", func(node *corev1.Node) { node.Annotations, node.Spec.Unschedulable = nil, false })
	c.want("db", "", allowed)
	c.wantMoves(0)
}

func TestPodsThatShareClaimsMakeOneMove(t *testing.T) {
	c := newCluster(t)
	for _, name := range []string{"x", "y", "z"} {
		c.claim(name, "move")
	}
	c.claim("scratch", "stay", metav1.OwnerReference{Kind: "Pod", Controller: new(true)})
	pods := []*corev1.Pod{c.pod("one", "a", "x", "y", "scratch"), c.pod("two", "a", "y", "z"), c.pod("three", "a", "z")}
	var evictions sync.WaitGroup
	for i := range 12 {
		evictions.Go(func() { c.want(pods[i%3].Name, "", http.StatusTooManyRequests) })
	}
	evictions.Wait()
	c.wantMoves(1)
}

func TestAClaimThatStaysKeepsThePodsOthers(t *testing.T) {
	c := newCluster(t)
	c.claim("data", "move")
	c.claim("logs", "stay")
	c.pod("db", "a", "data", "logs")
	c.want("db", "", http.StatusForbidden, "claim n/data cannot move without claim n/logs", "berth evacuate a", "berth.io/on-drain=Stay")
	c.wantMoves(0)
}

func TestADrainLastsUntilTheOldCopyIsGoneAndSparesTheSuccessor(t *testing.T) {
	c := draining(t)
	c.advance(v1alpha1.MoveCopying, "", "copying", 0)
	c.want("db", "", http.StatusTooManyRequests, "claim n/data to node b, 40% of 1Gi: copying")
	c.advance(v1alpha1.MoveCuttingOver, "", "stopping its pods", 0)
	c.remove("db")
	c.want("db", "", http.StatusTooManyRequests)
	c.advance(v1alpha1.MoveFinishing, v1alpha1.MoveCommitted, "erasing the old copy", 0)
	successor := c.pod("db", "b", "data")
	c.want("db", "", http.StatusTooManyRequests, "erasing the old copy")
	c.advance(v1alpha1.MoveSucceeded, v1alpha1.MoveCommitted, "", 0)
	c.want("db", "", http.StatusNotFound, "moved from node a to node b")
	c.want("db", `"object": {"deleteOptions": {"preconditions": {"uid": "`+string(successor.UID)+`"}}}`, allowed)
	c.advance(v1alpha1.MoveSucceeded, v1alpha1.MoveCommitted, "", 2*remembered)
	c.want("db", "", allowed)

	// The next drain may follow at once.
	c.advance(v1alpha1.MoveSucceeded, v1alpha1.MoveCommitted, "", 0)
	c.editNode("b", func(node *corev1.Node) { node.Spec.Unschedulable = true })
	c.want("db", "", http.StatusTooManyRequests)
	c.wantMoves(2)
}

func TestAFailureEndsTheDrainAndIsNotTriedAgainUnasked(t *testing.T) {
	c := draining(t)
	move := c.advance(v1alpha1.MoveFailed, v1alpha1.MoveAborted, "there is no room", time.Hour)
	for range 3 {
		c.want("db", "", http.StatusForbidden, "still holds claim n/data: there is no room", "delete volumemove "+move.Name, "berth.io/on-drain=Stay")
	}
	must(0, c.Client.Moves.Delete(c.ctx, c.wantMoves(1)[0]))
	c.want("db", "", http.StatusTooManyRequests)
	c.wantMoves(1)
}

func TestAFailureIsReportedAfterThePodHasGone(t *testing.T) {
	c := draining(t)
	c.pod("db", "", "data")
	c.advance(v1alpha1.MoveUndoing, v1alpha1.MoveAborted, "it was cancelled", 0)
	c.want("db", "", http.StatusTooManyRequests, "being undone")
	c.advance(v1alpha1.MoveFailed, v1alpha1.MoveAborted, "it was cancelled", 0)
	c.want("db", "", http.StatusForbidden, "still holds claim n/data", "it was cancelled", "berth evacuate a")
	c.advance(v1alpha1.MoveFailed, v1alpha1.MoveCommitted, "node a keeps the old copy", 0)
	c.want("db", "", http.StatusForbidden, "has moved claim n/data to node b, but node a keeps the old copy")
	c.pod("db", "a", "data")
	c.want("db", "", http.StatusForbidden, "keeps the old copy")
}

func TestADrainWaitsForAMoveThatItDidNotMakeAndNeverCancelsIt(t *testing.T) {
	c := newCluster(t)
	c.claim("data", "stay")
	c.pod("db", "a", "data")
	must(c.Client.Moves.Create(c.ctx, &v1alpha1.VolumeMove{ObjectMeta: metav1.ObjectMeta{Name: "by-hand"}}))
	c.advance(v1alpha1.MoveCopying, "", "copying", 0)
	c.want("db", "", http.StatusTooManyRequests, "by-hand")
	c.editNode("a", uncordon)
	c.want("db", "", allowed)
	must(0, c.withdraw(c.ctx, "by-hand"))
	c.wantMoves(1)
}

func TestCallingOffADrainWithdrawsItsMoveUntilThatCutsOver(t *testing.T) {
	for _, test := range []struct {
		phase   v1alpha1.MovePhase
		outcome v1alpha1.MoveOutcome
		change  func(*corev1.Node)
		left    int
	}{
		{v1alpha1.MoveCopying, "", func(*corev1.Node) {}, 1},
		{v1alpha1.MoveCopying, "", uncordon, 0},
		{v1alpha1.MoveCopying, "", stay, 0},
		{v1alpha1.MoveFailed, v1alpha1.MoveAborted, uncordon, 0},
		{v1alpha1.MoveCuttingOver, "", uncordon, 1},
		{v1alpha1.MoveFailed, v1alpha1.MoveCommitted, uncordon, 1},
	} {
		t.Run(string(test.phase), func(t *testing.T) {
			c := draining(t)
			move := c.advance(test.phase, test.outcome, "", 0)
			c.editNode("a", test.change)
			must(0, c.withdraw(c.ctx, move.Name))
			if left := c.wantMoves(test.left); test.left > 0 && left[0].Spec.Cancelled {
				t.Error("the move is cancelled")
			}
		})
	}
}

func TestAFailedReadHoldsOnlyWhatIsKnownToBeDrained(t *testing.T) {
	c := draining(t)
	c.advance(v1alpha1.MoveCopying, "", "copying", 0)
	c.pod("web", "a", "other")
	down := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusInternalServerError) }))
	defer down.Close()
	broken := must(kube.New(&rest.Config{Host: down.URL}))
	c.Client.Claims = broken.Claims
	c.want("web", "", http.StatusTooManyRequests, "could not check", "berth.io/on-drain=Stay")
	c.Client.Pods = broken.Pods
	c.want("web", "", allowed, "could not check")
	c.want("db", "", http.StatusTooManyRequests, "copying")
}

func TestWhatIsNoEvictionIsAnError(t *testing.T) {
	for _, body := range []string{"", "{}", `{"request": {"name": "db", "namespace": "n", "object": {}}}`, strings.Repeat(" ", 2*mostReviewSize)} {
		recorder := httptest.NewRecorder()
		if new(hook).review(recorder, httptest.NewRequest(http.MethodPost, "/evictions", strings.NewReader(body))); recorder.Code != http.StatusBadRequest {
			t.Errorf("%.40q gave %d", body, recorder.Code)
		}
	}
}

func TestEveryReplicaIsTrustedEvenIfTheConfigurationIsReplaced(t *testing.T) {
	client, ctx := fakeapi.New(t), t.Context()
	var addresses []string
	for range 2 {
		listener := must(net.Listen("tcp", "127.0.0.1:0"))
		addresses = append(addresses, listener.Addr().String())
		t.Cleanup(async.Start(ctx, func(ctx context.Context) {
			if err := Serve(ctx, listener, Config{Client: client, Namespace: "berth", Log: slog.New(slog.DiscardHandler)}); err != nil {
				t.Error(err)
			}
		}))
	}
	for range 2 {
		made := must(client.Webhooks.Create(ctx, &registrationv1.ValidatingWebhookConfiguration{ObjectMeta: metav1.ObjectMeta{Name: Name}, Webhooks: make([]registrationv1.ValidatingWebhook, 1)}))
		for _, address := range addresses {
			testbed.Eventually(t, func() error {
				roots := x509.NewCertPool()
				roots.AppendCertsFromPEM(must(client.Webhooks.Get(ctx, Name)).Webhooks[0].ClientConfig.CABundle)
				caller := http.Client{Transport: &http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: roots, ServerName: "berth-drain.berth.svc"}}}
				reply, err := caller.Get("https://" + address + "/readyz")
				if err != nil {
					return err
				}
				defer reply.Body.Close()
				if reply.StatusCode != http.StatusOK {
					return errors.New(reply.Status)
				}
				return nil
			})
		}
		must(0, client.Webhooks.Delete(ctx, made))
	}
}

func TestRestartsDoNotGrowTheBundleForGood(t *testing.T) {
	old, own := must(newIdentity("old")), must(newIdentity("own"))
	bundle := must(own.addTo(bytes.Repeat(must(cert.EncodeCertificates(old.authority)), 2*mostAuthorities)))
	if all := must(cert.ParseCertsPEM(bundle)); len(all) != mostAuthorities || must(own.addTo(bundle)) != nil {
		t.Errorf("the bundle has %d authorities, or lacks the newest", len(all))
	}
	if must(own.addTo([]byte("damaged"))) == nil {
		t.Error("a damaged bundle is left as it is")
	}
}

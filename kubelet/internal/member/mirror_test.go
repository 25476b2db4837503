package member

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/kube"
)

func TestAStaticPodThatComesBackWhileItStopsIsGivenAnew(t *testing.T) {
	m := &Member{copies: &copies{dir: t.TempDir()}, statusWork: kube.NewQueue("pod"), changed: make(chan struct{}, 1)}
	defer m.statusWork.ShutDown()
	expect := func(when string, want int) []*corev1.Pod {
		t.Helper()
		select {
		case <-m.changed:
		default:
			t.Fatalf("%s: the kubelet is told nothing", when)
		}
		given, _, _ := m.take(nil)
		if len(given) != want {
			t.Fatalf("%s: the kubelet is given %d pods, want %d", when, len(given), want)
		}
		return given
	}
	file := []*corev1.Pod{{ObjectMeta: metav1.ObjectMeta{Name: "etcd", UID: "hash"}}}
	m.SetStatic(file)
	old := *expect("at first", 1)[0]
	m.SetStatic(nil)
	expect("without its file", 0)
	m.SetStatic(file)
	expect("with its file again", 1)

	old.Status.Phase = corev1.PodSucceeded
	if err := m.UpdatePodStatus(t.Context(), &old); err != nil {
		t.Fatal(err)
	}
	m.PodRemoved(&old)
	expect("once it has stopped", 0)
	if phase := expect("next", 1)[0].Status.Phase; phase != "" {
		t.Errorf("it starts as %s", phase)
	}
}

func TestAMirrorThatHasEndedStandsOnlyForAPodThatHas(t *testing.T) {
	static := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "hash"}}
	mirror := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{corev1.MirrorPodAnnotationKey: "hash"}}}
	if !mirrors(mirror, static, true) || mirrors(mirror, nil, false) {
		t.Error("a mirror that runs must stay just as long as its pod")
	}
	mirror.Status.Phase = corev1.PodSucceeded
	if !mirrors(mirror, static, false) || mirrors(mirror, static, true) {
		t.Error("a mirror that has ended must stay just until its pod runs again")
	}
}

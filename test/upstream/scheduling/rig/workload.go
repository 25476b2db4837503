package rig

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/tools/cache"

	"berth.io/berth/internal/base/units"
)

// Claim returns a claim on the pool. It is for a raw volume, which needs no mkfs.
func Claim(name string, bytes int64) *corev1.PersistentVolumeClaim {
	return &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: Namespace, Name: name},
		Spec: corev1.PersistentVolumeClaimSpec{
			StorageClassName: new(Pool), VolumeMode: new(corev1.PersistentVolumeBlock), AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			Resources: corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(bytes, resource.BinarySI)}},
		},
	}
}

// Pod returns a pod for that scheduler, which uses the claims.
func Pod(name string, scheduler Kind, claims ...*corev1.PersistentVolumeClaim) *corev1.Pod {
	requests := corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("100m"), corev1.ResourceMemory: resource.MustParse("128Mi")}
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: Namespace, Name: name}, Spec: corev1.PodSpec{
		SchedulerName: scheduler.Name, TerminationGracePeriodSeconds: new(int64(0)),
		Containers: []corev1.Container{{Name: "app", Image: "app", Resources: corev1.ResourceRequirements{Requests: requests}}},
	}}
	for _, claim := range claims {
		source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name}}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: claim.Name, VolumeSource: source})
	}
	return pod
}

// Submit creates the claims, and then a pod that uses them.
func (r *Rig) Submit(ctx context.Context, name string, scheduler Kind, claims ...*corev1.PersistentVolumeClaim) error {
	for _, claim := range claims {
		if _, err := r.Berth.Claims.In(Namespace).Create(ctx, claim); err != nil {
			return err
		}
	}
	return Err(r.Berth.Pods.In(Namespace).Create(ctx, Pod(name, scheduler, claims...)))
}

// Share is the space that each pod of a burst takes.
const Share = 2 * units.Mi

// PodName returns the name of the i-th pod, and of its first claim.
func PodName(i int) string { return fmt.Sprint("pod-", i) }

// SubmitShare submits the i-th pod of a burst. Every so many, one has its Share as two claims.
func (r *Rig) SubmitShare(ctx context.Context, i int, scheduler Kind, pairEvery int) error {
	name := PodName(i)
	if i%pairEvery == 0 {
		return r.Submit(ctx, name, scheduler, Claim(name, Share/2), Claim(name+"-wal", Share/2))
	}
	return r.Submit(ctx, name, scheduler, Claim(name, Share))
}

// CountBound returns a count, which stays current, of the pods that have been given a node.
func (r *Rig) CountBound() *atomic.Int64 {
	var count atomic.Int64
	factory := informers.NewSharedInformerFactoryWithOptions(r.Client, 0,
		informers.WithTweakListOptions(func(options *metav1.ListOptions) { options.FieldSelector = "spec.nodeName!=" }))
	r.Must(Err(factory.Core().V1().Pods().Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: func(any) { count.Add(1) }})))
	factory.Start(r.t.Context().Done())
	r.t.Cleanup(factory.Shutdown)
	return &count
}

// Background runs a task until stop is called or the test ends. An error fails the test.
func (r *Rig) Background(task func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(r.t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		if err := task(ctx); err != nil && ctx.Err() == nil {
			r.t.Error(err)
		}
	})
	stop = func() {
		cancel()
		running.Wait()
	}
	r.t.Cleanup(stop)
	return stop
}

package allocator

import (
	"fmt"

	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
)

// Results returns the devices that a claim has been allocated.
func Results(claim *resourceapi.ResourceClaim) []resourceapi.DeviceRequestAllocationResult {
	if claim == nil || claim.Status.Allocation == nil {
		return nil
	}
	return claim.Status.Allocation.Devices.Results
}

// Immediate says whether a claim is to be allocated without waiting for a pod.
func Immediate(claim *resourceapi.ResourceClaim) bool {
	return claim.Annotations[v1alpha1.AllocateAnnotation] == v1alpha1.AllocateImmediately
}

// ClassNames returns the class of each request and subrequest of a claim, by its name in results.
func ClassNames(claim *resourceapi.ResourceClaim) map[string]string {
	names := map[string]string{}
	for _, request := range claim.Spec.Devices.Requests {
		if request.Exactly != nil {
			names[request.Name] = request.Exactly.DeviceClassName
		}
		for _, sub := range request.FirstAvailable {
			names[request.Name+"/"+sub.Name] = sub.DeviceClassName
		}
	}
	return names
}

// BuiltInClasses returns the DeviceClasses that the chart installs.
func BuiltInClasses() (all []*resourceapi.DeviceClass) {
	for _, class := range [][2]string{{v1alpha1.DiskClass, "disk"}, {v1alpha1.DeviceClass, "device"}} {
		expression := fmt.Sprintf(`device.driver == %q && device.attributes[%[1]q].kind == %q`, v1alpha1.DRADriverName, class[1])
		all = append(all, &resourceapi.DeviceClass{
			ObjectMeta: metav1.ObjectMeta{Name: class[0]},
			Spec:       resourceapi.DeviceClassSpec{Selectors: []resourceapi.DeviceSelector{{CEL: &resourceapi.CELDeviceSelector{Expression: expression}}}},
		})
	}
	return all
}

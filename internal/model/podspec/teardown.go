package podspec

// The reasons of the events that say what holds up a pod's teardown.
const (
	ReasonFailedKill      = "FailedKillPod"
	ReasonFailedUnmount   = "FailedUnmount"
	ReasonFailedUnprepare = "FailedUnprepareDynamicResources"
	// ReasonUnblocked follows any of them, once that has passed.
	ReasonUnblocked = "TeardownResumed"
)

// BlocksTeardown says whether an event's reason is that a pod cannot stop, or let go of what it holds.
func BlocksTeardown(reason string) bool {
	return reason == ReasonFailedKill || reason == ReasonFailedUnmount || reason == ReasonFailedUnprepare
}

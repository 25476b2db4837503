package conformance

// exception foretells that the tests whose names hold text do not pass. Those that
// are not runnable are never started.
type exception struct {
	text    string
	verdict verdict
	reason  string
}

// exceptions is told whether this kernel can make dummy network interfaces.
func exceptions(dummyLinks bool) []exception {
	const resize = "They check limits in cgroups, which the test bed leaves alone. Nor would they pass with cgroups: berth does not resize a running pod"
	all := []exception{
		{"PLR Pod InPlace Resize", notRunnable, resize},
		{"Pod InPlace Resize Init Container", notRunnable, resize},
		{"should support sysctls", notRunnable, "They set `kernel.shm_rmid_forced`, and the test bed keeps `/proc/sys/kernel` read-only"},
	}
	if !dummyLinks {
		all = append(all, exception{"should enable privileged commands", notRunnable, "It makes a dummy network interface, which this kernel lacks"})
	}
	return all
}

package conformance

// exception foretells that the tests whose names hold text do not pass. Those that
// are not runnable are never started.
type exception struct {
	text    string
	verdict verdict
	reason  string
}

func exceptions() []exception {
	const resize = "They read limits from cgroup files, and the test bed gives containers no cgroup. They would fail with one, since berth does not resize a running pod"
	return []exception{
		{"PLR Pod InPlace Resize", notRunnable, resize},
		{"Pod InPlace Resize Init Container", notRunnable, resize},
	}
}

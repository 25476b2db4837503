package podspec

// ReasonInterrupted is in the status of a container that exited with 0 after its kubelet began to stop it.
const ReasonInterrupted = "Interrupted"

package node_test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/testbed/berthnode"
)

func TestWhySaysWhatHoldsAPodBack(t *testing.T) {
	b := berthnode.New(t).Start("--node-name", "here")
	pool := func(size string) string {
		return "---\n{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: default}, spec: {file: {directory: " + b.Root + "/p, size: " + size + "}}}\n"
	}
	b.MustWith(pool("64Mi")+claim("data", "100Mi")+usingClaim("large", "data", idle)+
		pod("choosy", "nodeSelector: {disk: ssd}", only(idle))+
		pod("imageless", "containers: [{name: c, image: localhost/absent:1, imagePullPolicy: Never}]"), "apply", "-f", "-")

	contains(t, b.Must("why", "large"), `large needs 100Mi of pool "default" (data 100Mi). The only node does not have it.`, "here   64Mi   36Mi")
	contains(t, b.Must("why", "large", "-o", "json"), `"blocked": true`, `"missingBytes": 37748736`)
	contains(t, b.Must("why", "choosy"), "choosy cannot start: ", "--node-labels")
	eventuallyPrints(t, b, []string{"why", "imageless"}, "has been given node here, and is Pending", `"localhost/absent:1" is not on the node`)
	fails(t, b.Run("", "why", "large", "-n", "other"), 2, `no pod "large" in namespace other`)

	b.Apply(pool("128Mi"))
	b.AwaitPod("large", inPhase(corev1.PodRunning))
	equal(t, "the answer", b.Must("why", "large"), "large has been given node here, and is Running.\n")
}

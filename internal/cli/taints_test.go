package cli

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/testbed"
)

func TestTaintsAreReadAsKubectlWritesThem(t *testing.T) {
	taints, err := parseTaints([]string{"example.com/role=db:NoSchedule", "example.com/role:NoExecute"})
	testbed.Check(t, err)
	testbed.WantEqual(t, "the taints", taints, []corev1.Taint{
		{Key: "example.com/role", Value: "db", Effect: corev1.TaintEffectNoSchedule}, {Key: "example.com/role", Effect: corev1.TaintEffectNoExecute},
	})
	for text, want := range map[string]string{
		"a=b": "must end in", "a=b:noschedule": "must end in", "a:b:NoSchedule": "must end in", "": "must end in",
		"=b:NoSchedule": "the key of", "a=b=c:NoSchedule": "the value of", "a=b:NoExecute,a=c:NoExecute": "an earlier taint",
	} {
		_, err := parseTaints(strings.Split(text, ","))
		testbed.WantError(t, err, want)
	}
}

func FuzzTaints(f *testing.F) {
	f.Add("example.com/role=db:NoSchedule")
	f.Add("a=:NoExecute")
	f.Fuzz(func(t *testing.T, text string) {
		if taints, err := parseTaints([]string{text}); err == nil {
			testbed.WantEqual(t, "the taint, written again", taints[0].ToString(), strings.Replace(text, "=:", ":", 1))
		}
	})
}

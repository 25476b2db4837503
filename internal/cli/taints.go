package cli

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/validate/content"
)

// parseTaints reads taints as kubectl writes them: key=value:effect, or key:effect.
func parseTaints(texts []string) (taints []corev1.Taint, _ error) {
	effects := []corev1.TaintEffect{corev1.TaintEffectNoSchedule, corev1.TaintEffectPreferNoSchedule, corev1.TaintEffectNoExecute}
	for _, text := range texts {
		pair, effect, _ := strings.Cut(text, ":")
		key, value, _ := strings.Cut(pair, "=")
		taint := corev1.Taint{Key: key, Value: value, Effect: corev1.TaintEffect(effect)}
		if !slices.Contains(effects, taint.Effect) {
			return nil, fmt.Errorf("%q must end in :NoSchedule, :PreferNoSchedule or :NoExecute", text)
		}
		if faults := content.IsLabelKey(key); len(faults) > 0 {
			return nil, fmt.Errorf("the key of %q: %s", text, faults[0])
		}
		if faults := content.IsLabelValue(value); len(faults) > 0 {
			return nil, fmt.Errorf("the value of %q: %s", text, faults[0])
		}
		if slices.ContainsFunc(taints, func(earlier corev1.Taint) bool { return earlier.MatchTaint(&taint) }) {
			return nil, fmt.Errorf("%q has the key and effect of an earlier taint; keep one", text)
		}
		taints = append(taints, taint)
	}
	return taints, nil
}

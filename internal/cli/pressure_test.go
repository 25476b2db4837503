package cli

import (
	"testing"

	"berth.io/berth/kubelet"
)

func TestAThresholdIsASizeOrAPercentage(t *testing.T) {
	for text, want := range map[string]kubelet.Threshold{"0": {}, "0%": {}, "1.5Gi": {Bytes: 3 << 29}, "2.5%": {Percent: 2.5}} {
		if got, err := parseThreshold(text); got != want || err != nil {
			t.Errorf("%s is %v, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "%", "-1Mi", "-1%", "100%", "NaN%", "1GB", "1Gi%"} {
		if got, err := parseThreshold(text); err == nil {
			t.Errorf("%q is %v", text, got)
		}
	}
}

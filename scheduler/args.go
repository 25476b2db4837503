package scheduler

import (
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/yaml"
)

// strategy says which of the nodes that have space is preferred.
type strategy string

const (
	// spreading prefers the node whose pools stay emptiest. It is the default.
	spreading strategy = "Spread"
	// packing prefers the fullest, which keeps space elsewhere for large claims.
	packing strategy = "Pack"
)

// args is the plugin's entry in a profile's pluginConfig.
type args struct {
	Strategy strategy `json:"strategy"`
}

func parseArgs(object runtime.Object) (args, error) {
	parsed := args{Strategy: spreading}
	if object == nil {
		return parsed, nil
	}
	raw, ok := object.(*runtime.Unknown)
	if !ok {
		return parsed, errors.New("they must have no kind")
	}
	if err := yaml.UnmarshalStrict(raw.Raw, &parsed); err != nil {
		return parsed, err
	}
	if parsed.Strategy != spreading && parsed.Strategy != packing {
		return parsed, fmt.Errorf("strategy: %q is neither %s nor %s", parsed.Strategy, spreading, packing)
	}
	return parsed, nil
}

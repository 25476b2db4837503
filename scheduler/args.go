package scheduler

import (
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/yaml"
)

// Strategy says which of the nodes that have room is preferred.
type Strategy string

const (
	// Spread prefers the node whose pools stay emptiest. It is the default.
	Spread Strategy = "Spread"
	// Pack prefers the fullest, which keeps room elsewhere for large claims.
	Pack Strategy = "Pack"
)

// args is the plugin's entry in a profile's pluginConfig.
type args struct {
	Strategy Strategy `json:"strategy"`
}

func parseArgs(object runtime.Object) (args, error) {
	parsed := args{Strategy: Spread}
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
	if parsed.Strategy != Spread && parsed.Strategy != Pack {
		return parsed, fmt.Errorf("strategy: %q is neither %s nor %s", parsed.Strategy, Spread, Pack)
	}
	return parsed, nil
}

package podspec

import (
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// CheckResourceName says why a kubelet would refuse name as a plugin's resource.
func CheckResourceName(name string) error {
	if !strings.Contains(name, "/") {
		return fmt.Errorf("resource name %q needs a domain, as in example.com/%s", name, name)
	}
	if strings.Contains(name, "kubernetes.io/") || strings.HasPrefix(name, "requests.") {
		return fmt.Errorf("resource name %q is reserved for Kubernetes", name)
	}
	// The name must still be valid as a quota's key.
	if causes := validation.IsQualifiedName("requests." + name); len(causes) > 0 {
		return fmt.Errorf("resource name %q: %s", name, causes[0])
	}
	return nil
}

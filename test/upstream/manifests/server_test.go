package manifests_test

import (
	"cmp"
	"encoding/json"
	"errors"
	"regexp"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/test/upstream/controlplane"
)

type server struct{ client rest.Interface }

// startServer turns off the admission plugins that add to an object: they are
// a cluster's policy, and no part of Kubernetes' defaults.
func startServer(t *testing.T) server {
	plane := controlplane.Start(t, "--disable-admission-plugins=ServiceAccount,Priority,DefaultTolerationSeconds,StorageObjectInUseProtection,RuntimeClass")
	config := plane.Admin(t)
	config.WarningHandler = rest.NoWarnings{}
	return server{kubernetes.NewForConfigOrDie(config).CoreV1().RESTClient()}
}

// send converts YAML as kubectl does, and returns the server's object or error.
func (s server) send(t *testing.T, verb string, text []byte, dryRun bool) (manifest.Object, error) {
	t.Helper()
	body, err := yaml.YAMLToJSON(text)
	must(t, err)
	var head struct {
		metav1.TypeMeta
		Metadata struct{ Name string }
	}
	must(t, json.Unmarshal(body, &head))
	resource, _ := meta.UnsafeGuessKindToResource(head.GroupVersionKind())
	root := "/apis/" + head.APIVersion
	if resource.Group == "" {
		root = "/api/v1"
	}
	request := s.client.Verb(verb).AbsPath(root).NamespaceIfScoped("default", !strings.HasSuffix(head.Kind, "Class")).Resource(resource.Resource)
	if verb != "POST" {
		request.Name(head.Metadata.Name)
	}
	if dryRun {
		request.Param("dryRun", "All")
	}
	result := request.Param("fieldValidation", "Strict").SetHeader("Content-Type", "application/json").SetHeader("Accept", "application/json").
		Body(body).Do(t.Context())
	if err := result.Error(); err != nil {
		return nil, err
	}
	raw, _ := result.Raw()
	object, _ := manifest.New(head.Kind)
	must(t, json.Unmarshal(raw, object))
	return object, nil
}

var undecodable = regexp.MustCompile(`unknown field "([^"]+)"|Go struct field \w*\.(\S+) of type`)

// faultyFields returns the paths that a server's rejection names. The path of a
// value that does not parse, such as a quantity, is empty.
func faultyFields(t *testing.T, err error) (paths []string) {
	t.Helper()
	status, ok := errors.AsType[*apierrors.StatusError](err)
	switch {
	case ok && apierrors.IsInvalid(err):
		for _, cause := range status.ErrStatus.Details.Causes {
			paths = append(paths, cause.Field)
		}
	case ok && apierrors.IsBadRequest(err):
		for _, match := range undecodable.FindAllStringSubmatch(err.Error(), -1) {
			paths = append(paths, cmp.Or(match[1], match[2]))
		}
		if paths == nil {
			return []string{""}
		}
	default:
		t.Fatalf("the server's answer is %v, want a rejection of the manifest", err)
	}
	return paths
}

// names reports whether berth's path is the server's, or a more exact one. The
// server often leaves out an index or a step, or stops at the parent.
func names(ours, theirs string) bool {
	steps := func(path string) []string {
		return strings.FieldsFunc(path, func(r rune) bool { return strings.ContainsRune(".[]", r) })
	}
	wanted := steps(theirs)
	for _, step := range steps(ours) {
		if len(wanted) > 0 && wanted[0] == step {
			wanted = wanted[1:]
		}
	}
	return len(wanted) == 0
}

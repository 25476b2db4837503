package sendpod

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"unicode"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"berth.io/berth/api/podconfig"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/kubelet"
)

const (
	maxYAML   = 3 << 20
	maxSource = 253
	// maxBare is the most that is searched for a wrapped pod or a bare name.
	maxBare = 256 << 10
	// fileName stands for a file's in errors.
	fileName = "Yaml"
)

// Request is a PodInfo that makes sense.
type Request struct {
	Op     kubelet.PodOperation
	Source string
	// Keys names the objects. Set holds them, if the operation stores any.
	Keys []manifest.Key
	Set  *manifest.Set
}

// Stores reports whether the operation stores its objects, rather than only naming them.
func (r Request) Stores() bool {
	return r.Op != kubelet.DELETE && r.Op != kubelet.REMOVE && r.Op != kubelet.RECONCILE
}

func parse(info *podconfig.PodInfo) (Request, error) {
	r := Request{Op: kubelet.PodOperation(info.Operation), Source: info.Source}
	switch {
	case r.Op < kubelet.SET || r.Op > kubelet.RESTORE:
		return r, errors.New("the request is malformed, or its Operation is not from 0 to 6")
	case len(info.Yaml) > maxYAML:
		return r, fmt.Errorf("the Yaml has %d bytes, and the limit is 3 MiB", len(info.Yaml))
	case len(r.Source) > maxSource || strings.ContainsFunc(r.Source, unicode.IsControl):
		return r, fmt.Errorf("the Source must be at most %d bytes, with no control character", maxSource)
	}
	var err error
	if r.Set, err = manifest.Parse(fileName, info.Yaml); err != nil {
		if err = r.parseLoosely(info.Yaml, err); err != nil || r.Keys != nil {
			return r, err
		}
	}
	r.Keys = store.ItemsOf(r.Set).Keys()
	// An empty SET removes everything, so text that holds only skipped kinds must not pass for one.
	if len(r.Keys) == 0 && (r.Op != kubelet.SET || len(r.Set.Notices) > 0) {
		return r, errors.New("the Yaml holds no object that berth reads")
	}
	return r, nil
}

// parseLoosely reads what clients send that is no manifest: a Pod under the key
// kubepod, or only a Pod's name. For anything else it returns refusal.
func (r *Request) parseLoosely(text []byte, refusal error) (err error) {
	var wrapper struct {
		Pod json.RawMessage `json:"kubepod"`
	}
	if len(text) > maxBare || yaml.Unmarshal(text, &wrapper) != nil {
		return refusal
	}
	if wrapper.Pod != nil {
		text = wrapper.Pod
	}
	var head metav1.PartialObjectMetadata
	if yaml.Unmarshal(text, &head) != nil || head.Name == "" {
		return refusal
	}
	switch {
	case !r.Stores() && cmp.Or(head.Kind, "Pod") == "Pod" && !strings.Contains(string(text), "\n---"):
		r.Keys = []manifest.Key{{Kind: "Pod", Namespace: cmp.Or(head.Namespace, metav1.NamespaceDefault), Name: head.Name}}
		return nil
	case wrapper.Pod == nil:
		return refusal
	case head.Kind == "" && head.APIVersion == "":
		// A Pod that came through a typed client has lost these.
		text = append([]byte(`{"apiVersion":"v1","kind":"Pod",`), text[1:]...)
	}
	r.Set, err = manifest.Parse(fileName, text)
	return err
}

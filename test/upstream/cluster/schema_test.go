package cluster_test

import (
	"fmt"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/yaml"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/poolspec"
)

func (s *scene) parsePool(name, spec string) *v1alpha1.Pool {
	pool := &v1alpha1.Pool{ObjectMeta: metav1.ObjectMeta{Name: name}}
	s.check(yaml.UnmarshalStrict([]byte("{"+spec+"}"), &pool.Spec))
	return pool
}

// dryRun returns the Pool as the server would store it. No agent ever sees it.
func (s *scene) dryRun(verb, path string, pool *v1alpha1.Pool) (*v1alpha1.Pool, error) {
	pool.APIVersion, pool.Kind = v1alpha1.GroupVersion.String(), "Pool"
	body, err := s.admin.RESTClient().Verb(verb).AbsPath("/apis/berth.io/v1alpha1/pools", path).Param("dryRun", "All").
		SetHeader("Content-Type", "application/yaml").Body(must(yaml.Marshal(pool))).Do(s.ctx).Raw()
	if err != nil {
		if !apierrors.IsInvalid(err) {
			s.Fatal(err)
		}
		return nil, fmt.Errorf("%w: %s", err, body)
	}
	stored := &v1alpha1.Pool{}
	return stored, yaml.Unmarshal(body, stored)
}

func theServerAndStandaloneJudgePoolsAlike(s *scene) {
	const file, whole = `file: {directory: /a}`, `, whole: {}`
	judge := func(name, spec string, valid bool) {
		pool := s.parsePool(name, spec)
		errs := poolspec.Validate(pool)
		stored, err := s.dryRun("POST", "", pool)
		if (len(errs) == 0) != valid || (err == nil) != valid {
			s.Errorf("%s {%.80s}: standalone says %v and the server %v, want valid=%t", name, spec, errs, err, valid)
		} else if poolspec.Default(pool); valid && string(must(yaml.Marshal(pool.Spec))) != string(must(yaml.Marshal(stored.Spec))) {
			s.Errorf("{%s}: standalone defaults it to %+v, and the server to %+v", spec, pool.Spec, stored.Spec)
		}
	}
	for spec, valid := range map[string]bool{
		``:                                       false,
		`file: {directory: /srv/a b, size: 1Gi}`: true,
		`file: {directory: "/a/..b/[", size: 1}`: true,
		file + whole:                             false,
		file + `, disks: {type: SSD}`:            false,
		`file: {}`:                               false,
		`file: {directory: a}`:                   false,
		`file: {directory: /a/../b}`:             false,
		`file: {directory: /a/..}`:               false,
		`file: {directory: "/a\nb"}`:             false,
		`file: {directory: /a, size: 0}`:         false,
		`file: {directory: /a, size: -1Gi}`:      false,
		`file: {directory: /a, reserve: 0}`:      true,
		`file: {directory: /a, reserve: -1Gi}`:   false,
		`file: {directory: /a, reserve: 1Gi, allowUnguaranteedSpace: true}`: true,
		`file: {directory: /` + strings.Repeat("a", 3071) + `}`:             true,
		`file: {directory: /` + strings.Repeat("a", 3072) + `}`:             false,
		`whole: {}`:         false,
		`disks: {}` + whole: false,
		`disks: {allowUnrecognizedData: true}` + whole:                            false,
		`disks: {type: NVMe}` + whole:                                             true,
		`disks: {type: nvme}` + whole:                                             false,
		`disks: {paths: [sda]}` + whole:                                           false,
		`disks: {paths: [/dev/../sda]}` + whole:                                   false,
		`disks: {paths: ["/dev/a\0"]}` + whole:                                    false,
		`disks: {minSize: 1Gi, maxSize: 1024Mi}` + whole:                          true,
		`disks: {minSize: 2Gi, maxSize: 1Gi}` + whole:                             false,
		`disks: {maxSize: 0}` + whole:                                             false,
		`disks: {paths: [` + strings.Repeat("/a,", 1024) + `]}` + whole:           true,
		`disks: {paths: [` + strings.Repeat("/a,", 1025) + `]}` + whole:           false,
		`disks: {type: SSD}, whole: {via: [CSI, DevicePlugin], afterUse: Keep}`:   true,
		`disks: {type: SSD}, whole: {via: [csi]}`:                                 false,
		`disks: {type: SSD}, whole: {via: [CSI, CSI]}`:                            false,
		`disks: {type: SSD}, whole: {via: [DevicePlugin]}`:                        false,
		`disks: {type: SSD}, whole: {afterUse: Erase}`:                            false,
		file + `, nodeSelector: {matchLabels: {a: b}}`:                            true,
		file + `, nodeSelector: {matchExpressions: [{key: a, operator: Exists}]}`: true,
		file + `, nodeSelector: {matchExpressions: [{key: a, operator: In}]}`:     false,
		file + `, nodeSelector: {matchExpressions: [{key: a, operator: Is}]}`:     false,
	} {
		judge("p", spec, valid)
	}
	for lvm, valid := range map[string]bool{
		``: true, `span: true`: true, `stripes: 2`: true, `stripes: 1`: false, `stripes: 65`: false, `stripes: 2, span: true`: false,
		`thin: {}`: true, `thin: {overcommit: "1.5", fillLimit: 100}`: true, `thin: {overcommit: "0.9"}`: false, `thin: {overcommit: 101}`: false,
		`thin: {fillLimit: 101}`: false, `volumeGroup: vg0`: false, `}, whole: {`: false,
	} {
		judge("p", `disks: {type: SSD}, lvm: {`+lvm+`}`, valid)
	}
	for group, valid := range map[string]bool{"vg_0.a-b": true, "": false, "--yes": false, "..": false, "a/b": false, strings.Repeat("a", 33): false} {
		judge("p", `lvm: {volumeGroup: "`+group+`"}`, valid)
	}
	for glob, valid := range map[string]bool{
		`sd*`: true, `sd[a-c]?`: true, `[^a]`: true, `[\]]`: true, `a]`: true, `\[`: true, `[a^]`: true,
		`sd[`: false, `[]`: false, `[^]`: false, `[a-]`: false, `[-a]`: false, `a\`: false, `*[`: false,
	} {
		for _, field := range []string{`model: '%s'`, `serial: '%s'`, `paths: ['/dev/%s']`} {
			judge("p", fmt.Sprintf(`disks: {`+field+`}`+whole, glob), valid)
		}
	}
	for name, valid := range map[string]bool{"a-1": true, "a.b": false, "Fast": false, strings.Repeat("a", 63): true, strings.Repeat("a", 64): false} {
		judge(name, file, valid)
	}
	old := must(s.api.Pools.Get(s.ctx, "charted"))
	for spec, valid := range map[string]bool{`file: {directory: //nowhere/./, size: 1Gi}`: true, `file: {directory: /b}`: false, `disks: {type: SSD}` + whole: false} {
		pool := s.parsePool(old.Name, spec)
		pool.ResourceVersion = old.ResourceVersion
		errs := poolspec.ValidateUpdate(old, pool)
		if _, err := s.dryRun("PUT", old.Name, pool); (len(errs) == 0) != valid || (err == nil) != valid {
			s.Errorf("changing to {%s}: standalone says %v and the server %v, want valid=%t", spec, errs, err, valid)
		}
	}
}

// orphan makes a Volume on a node that has no agent.
func (s *scene) orphan(spec v1alpha1.VolumeSpec) *v1alpha1.Volume {
	spec.Node, spec.Pool = "nowhere", "p"
	v := must(s.api.Volumes.Create(s.ctx, &v1alpha1.Volume{ObjectMeta: metav1.ObjectMeta{Name: s.name}, Spec: spec}))
	s.Cleanup(func() { s.check(s.api.Volumes.Delete(s.ctx, v)) })
	return v
}

func aVolumeCannotMoveOrTakeBackErasure(s *scene) {
	v := s.orphan(v1alpha1.VolumeSpec{Published: true, Erase: true})
	for want, edit := range map[string]func(*v1alpha1.VolumeSpec){
		"cannot change node":   func(spec *v1alpha1.VolumeSpec) { spec.Node = "elsewhere" },
		"cannot change pool":   func(spec *v1alpha1.VolumeSpec) { spec.Pool = "q" },
		"fsType cannot change": func(spec *v1alpha1.VolumeSpec) { spec.FSType = "xfs" },
		"stays published":      func(spec *v1alpha1.VolumeSpec) { spec.Published = false },
		"cannot be withdrawn":  func(spec *v1alpha1.VolumeSpec) { spec.Erase = false },
	} {
		changed := v.DeepCopy()
		edit(&changed.Spec)
		if _, err := s.api.Volumes.Update(s.ctx, changed); err == nil || !strings.Contains(err.Error(), want) {
			s.Errorf("got %v, want %q", err, want)
		}
	}
}

func anAgentWritesOnlyItsOwnNodesObjects(s *scene) {
	agent, unbound := must(kube.New(s.a.identity)), must(kube.New(s.token("berth-agent", nil)))
	other := s.orphan(v1alpha1.VolumeSpec{})
	other.Status.Phase = v1alpha1.VolumeReady
	for what, write := range map[string]func() error{
		"another's Volume":      func() error { return second(agent.Volumes.UpdateStatus(s.ctx, other)) },
		"another's NodeStorage": func() error { return second(agent.NodeStorages.UpdateStatus(s.ctx, s.b.storage(s.T))) },
		"with no pod's token":   func() error { return second(unbound.NodeStorages.UpdateStatus(s.ctx, s.a.storage(s.T))) },
		"a NodeStorage as its heir": func() error {
			meta := metav1.ObjectMeta{Name: "node-z", Annotations: map[string]string{v1alpha1.HeirAnnotation: s.a.name}}
			return second(agent.NodeStorages.Create(s.ctx, &v1alpha1.NodeStorage{ObjectMeta: meta}))
		},
		"another's Lease": func() error {
			return second(agent.Leases.Create(s.ctx, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: installation, Name: "agent.node-z"}}))
		},
	} {
		s.eventually(func() error {
			if err := write(); err == nil {
				s.Fatalf("an agent wrote %s", what)
			} else if !strings.Contains(err.Error(), "ValidatingAdmissionPolicy") {
				return fmt.Errorf("writing %s: %w", what, err)
			}
			return nil
		})
	}
	for _, resource := range []string{"volumes", "pools", "nodestorages"} {
		for _, verb := range []string{"update", "patch", "delete"} {
			review := &authorizationv1.SelfSubjectAccessReview{}
			review.Spec.ResourceAttributes = &authorizationv1.ResourceAttributes{Group: "berth.io", Resource: resource, Verb: verb}
			if must(kubernetes.NewForConfigOrDie(s.a.identity).AuthorizationV1().SelfSubjectAccessReviews().Create(s.ctx, review, metav1.CreateOptions{})).Status.Allowed {
				s.Errorf("an agent may %s %s", verb, resource)
			}
		}
	}
}

func second[T any](_ T, err error) error { return err }

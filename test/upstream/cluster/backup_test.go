package cluster_test

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/testbed"
)

func fromBackup(name, claim string) claimEdit {
	return func(c *corev1.PersistentVolumeClaim) {
		c.Spec.DataSourceRef = &corev1.TypedObjectReference{APIGroup: new("berth.io"), Kind: "Backup", Name: name}
		metav1.SetMetaDataAnnotation(&c.ObjectMeta, v1alpha1.BackupClaimAnnotation, claim)
	}
}

func (s *scene) backupPolicy(repository string) *v1alpha1.BackupPolicy {
	return &v1alpha1.BackupPolicy{
		ObjectMeta: metav1.ObjectMeta{Name: s.name},
		Spec:       v1alpha1.BackupPolicySpec{Repository: repository, SecretRef: corev1.SecretReference{Namespace: installation, Name: "berth-backup"}},
	}
}

func (s *scene) awaitBackup(namespace, name string, phase v1alpha1.BackupPhase, words ...string) {
	s.Helper()
	s.eventually(func() error {
		if b := must(s.api.Backups.In(namespace).Get(s.ctx, name)); b.Status.Phase != phase || !hasAll(b.Status.Message, words...) {
			return fmt.Errorf("the backup is %+v", b.Status)
		}
		return nil
	})
}

func aBackupRestoresOnAnyNodeAndOnlyInItsNamespace(s *scene) {
	a, b := s.nodes[0], s.nodes[1]
	s.filePool("200Mi", a, b)
	s.claim("data", "20Mi", marked(a))
	s.claim("wal", "20Mi", marked(a), raw)
	s.bound("data").write("rows")
	s.bound("wal").write("log")
	pod := s.pod("db", "data", "wal")

	policy := must(s.api.BackupPolicies.Create(s.ctx, s.backupPolicy(testbed.ServeS3(s, s.TempDir()))))
	defer func() { s.check(s.api.BackupPolicies.Delete(s.ctx, policy)) }()
	s.wantOutput("backup now data -n "+s.name, 1, "its Secret berth-system/berth-backup is not found")
	s.awaitEvent("data", "backup data-", "is not found")
	credentials := map[string]string{"password": "correct-horse", backup.AccessKeyID: "tester", backup.SecretKey: "battery-staple"}
	secret := must(s.api.Secrets.Create(s.ctx, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: installation, Name: "berth-backup"}, StringData: credentials}))
	defer func() { s.check(s.api.Secrets.Delete(s.ctx, secret)) }()

	// An agent that dies fails the backup, and its successor erases the snapshots.
	doomed := must(s.api.Backups.Create(s.ctx, backup.Named(s.name, "doomed", v1alpha1.BackupSpec{ClaimName: "data"})))
	s.eventually(func() error {
		storage := a.storage(s.T)
		if len(storage.Spec.Backups) == 0 {
			return fmt.Errorf("the backup is %+v", must(s.api.Backups.In(s.name).Get(s.ctx, doomed.Name)).Status)
		}
		a.agent.Kill()
		if text := string(must(yaml.Marshal(storage))) + string(storage.Spec.Backups[0].Access); strings.Contains(text, "battery-staple") {
			s.Errorf("the NodeStorage has a credential:\n%s", text)
		}
		return nil
	})
	a.start(s.T)
	s.awaitBackup(s.name, "doomed", v1alpha1.BackupFailed, "was stopped before it had finished")

	s.wantOutput("backup now wal -n "+s.name, 0, "of data, wal is stored")
	s.wantOutput("volumes", 0, "BACKUP")
	var taken *v1alpha1.Backup
	for _, object := range must(s.api.Backups.In(s.name).List(s.ctx)) {
		if object.Status.Phase == v1alpha1.BackupSucceeded {
			taken = object
		}
	}

	// A tenant needs only a claim. Its pod decides where that lands.
	s.claim("copy", "24Mi", fromBackup(taken.Name, "data"))
	reader := s.podTemplate("reader", "copy")
	reader.Spec.NodeSelector = map[string]string{corev1.LabelHostname: b.name}
	must(s.api.Pods.Create(s.ctx, reader))
	s.bound("copy").wantData("rows")
	testbed.WantEqual(s, "the pod's node", s.nodeOf("reader").name, b.name)
	s.claim("small", "8Mi", marked(b), raw, fromBackup(taken.Name, "wal"))
	s.awaitEvent("small", "less than the 20Mi")

	// Another namespace gets nothing by the backup's ID.
	stranger := must(s.api.Backups.Create(s.ctx, backup.Named("default", "stolen", v1alpha1.BackupSpec{ID: taken.Status.ID})))
	s.awaitBackup("default", "stolen", v1alpha1.BackupFailed, "there is no repository")
	s.check(s.api.Backups.Delete(s.ctx, stranger))

	// All is lost but the repository, and the policy that names it.
	s.check(s.api.Pods.ForceDelete(s.ctx, pod))
	for _, object := range must(s.api.Backups.In(s.name).List(s.ctx)) {
		s.check(s.api.Backups.Delete(s.ctx, object))
	}
	s.clear()
	s.pool(s.name+"-new", fileSpec(s.name+"-new", "200Mi"), s.nodes...)
	s.class(s.name+"-now", func(class *storagev1.StorageClass) {
		class.Parameters["pool"], class.VolumeBindingMode = s.name+"-new", new(storagev1.VolumeBindingImmediate)
	})
	s.wantOutput("backup restore --all --class "+s.name+"-now", 0, "claim "+s.name+"/data is restored and verified", "/wal is restored")
	s.bound("data").wantData("rows")
	s.bound("wal").wantData("log")
	testbed.WantEqual(s, "the log's node", s.bound("wal").node.name, s.bound("data").node.name)
}

func onlyTheControllerReadsOneSecretAndHooksNeedTheRightToExec(s *scene) {
	controller, agent := must(kube.New(s.token("berth-controller", nil))), must(kube.New(s.nodes[0].identity))
	for _, c := range []struct {
		client          *kube.Client
		namespace, name string
		forbidden       bool
	}{{controller, installation, "berth-backup", false}, {controller, installation, "other", true}, {controller, s.name, "berth-backup", true}, {agent, installation, "berth-backup", true}} {
		if _, err := c.client.Secrets.In(c.namespace).Get(s.ctx, c.name); apierrors.IsForbidden(err) != c.forbidden {
			s.Errorf("%s/%s: got %v", c.namespace, c.name, err)
		}
	}

	rbac, named := s.admin.RbacV1(), metav1.ObjectMeta{Name: s.name}
	subjects := []rbacv1.Subject{{Kind: "User", Name: "keeper"}}
	must(rbac.ClusterRoles().Create(s.ctx, &rbacv1.ClusterRole{ObjectMeta: named, Rules: []rbacv1.PolicyRule{
		{APIGroups: []string{"berth.io"}, Resources: []string{"backuppolicies"}, Verbs: []string{"create"}},
	}}, metav1.CreateOptions{}))
	must(rbac.ClusterRoleBindings().Create(s.ctx, &rbacv1.ClusterRoleBinding{ObjectMeta: named, Subjects: subjects, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: s.name}}, metav1.CreateOptions{}))
	must(rbac.Roles(s.name).Create(s.ctx, &rbacv1.Role{ObjectMeta: named, Rules: []rbacv1.PolicyRule{{APIGroups: []string{""}, Resources: []string{"pods/exec"}, Verbs: []string{"create"}}}}, metav1.CreateOptions{}))
	must(rbac.RoleBindings(s.name).Create(s.ctx, &rbacv1.RoleBinding{ObjectMeta: named, Subjects: subjects, RoleRef: rbacv1.RoleRef{Kind: "Role", Name: s.name}}, metav1.CreateOptions{}))
	keeper, policy := must(kube.New(s.plane.User(s.T, "keeper"))), s.backupPolicy("/backups")
	s.eventually(func() error { return keeper.BackupPolicies.CheckCreate(s.ctx, policy) })
	policy.Spec.Hooks, policy.Spec.Claims.Namespaces = []v1alpha1.BackupHook{{Before: []string{"sync"}}}, []string{s.name}
	s.eventually(func() error { return keeper.BackupPolicies.CheckCreate(s.ctx, policy) })
	for _, namespaces := range [][]string{nil, {"default"}, {s.name, "default"}} {
		policy.Spec.Claims.Namespaces = namespaces
		testbed.WantError(s, keeper.BackupPolicies.CheckCreate(s.ctx, policy), "needs the right to exec")
	}
}

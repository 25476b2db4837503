package controlplane_test

import (
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/controlplane"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestClientsHaveOnlyTheRightsBoundToThem(t *testing.T) {
	check := func(_ any, err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	plane, ctx := controlplane.Start(t), t.Context()
	admin := kubernetes.NewForConfigOrDie(plane.Admin(t))
	reader := metav1.ObjectMeta{Name: "reader"}
	accounts := admin.CoreV1().ServiceAccounts("default")
	check(accounts.Create(ctx, &corev1.ServiceAccount{ObjectMeta: reader}, metav1.CreateOptions{}))
	token, err := accounts.CreateToken(ctx, "reader", &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
	check(token, err)

	var listers []func() error
	for _, config := range []*rest.Config{plane.User(t, "ada", "readers"), plane.Bearer(token.Status.Token)} {
		loaded, err := clientcmd.BuildConfigFromFlags("", controlplane.Kubeconfig(t, config))
		check(loaded, err)
		list := func() error {
			_, err := kubernetes.NewForConfigOrDie(loaded).CoreV1().Pods("default").List(ctx, metav1.ListOptions{})
			return err
		}
		if err := list(); !apierrors.IsForbidden(err) {
			t.Fatalf("before any binding: %v, want Forbidden", err)
		}
		listers = append(listers, list)
	}

	check(admin.RbacV1().Roles("default").Create(ctx, &rbacv1.Role{
		ObjectMeta: reader,
		Rules:      []rbacv1.PolicyRule{{APIGroups: []string{""}, Resources: []string{"pods"}, Verbs: []string{"list"}}},
	}, metav1.CreateOptions{}))
	check(admin.RbacV1().RoleBindings("default").Create(ctx, &rbacv1.RoleBinding{
		ObjectMeta: reader,
		RoleRef:    rbacv1.RoleRef{Kind: "Role", Name: "reader"},
		Subjects:   []rbacv1.Subject{{Kind: "Group", Name: "readers"}, {Kind: "ServiceAccount", Name: "reader"}},
	}, metav1.CreateOptions{}))
	for _, list := range listers {
		testbed.Eventually(t, list)
	}
}

//go:build conformance

// Package suite is the tests that Kubernetes runs against both a node and a
// cluster, unchanged. It is only ever compiled, for package conformance to run.
package suite

import (
	"context"
	"flag"
	"os"
	"testing"

	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	_ "k8s.io/kubernetes/test/e2e/common"
	"k8s.io/kubernetes/test/e2e/framework"
	_ "k8s.io/kubernetes/test/e2e/framework/node/init"
	e2epod "k8s.io/kubernetes/test/e2e/framework/pod"
)

func TestMain(m *testing.M) {
	framework.RegisterCommonFlags(flag.CommandLine)
	framework.RegisterClusterFlags(flag.CommandLine)
	flag.Parse()
	framework.NewFrameworkExtensions = append(framework.NewFrameworkExtensions, func(f *framework.Framework) { f.DumpAllNamespaceInfo = describe })
	if framework.TestContext.KubeConfig == "" && !framework.TestContext.ListImages {
		// Without one, the framework would look for a cluster of its own accord.
		os.Stderr.WriteString("run make conformance\n")
		os.Exit(2)
	}
	framework.AfterReadingAllFlags(&framework.TestContext)
	os.Exit(m.Run())
}

func TestNode(t *testing.T) {
	gomega.RegisterFailHandler(framework.Fail)
	suite, reporter := framework.CreateGinkgoConfig()
	ginkgo.RunSpecs(t, "", suite, reporter)
}

// describe logs a failed test's pods and events. The framework's own report would
// wait two minutes for the kubelet's /metrics.
func describe(ctx context.Context, f *framework.Framework, namespace string) {
	e2epod.DumpAllPodInfoForNamespace(ctx, f.ClientSet, namespace, "")
	events, err := f.ClientSet.CoreV1().Events(namespace).List(ctx, metav1.ListOptions{})
	framework.ExpectNoError(err)
	for _, e := range events.Items {
		framework.Logf("%s %s %s: %s", e.LastTimestamp, e.InvolvedObject.Name, e.Reason, e.Message)
	}
}

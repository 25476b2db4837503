// Command berth-scheduler is kube-scheduler with berth's plugin. It takes the
// same flags and configuration, and differs only in its defaults.
package main

import (
	"os"

	"k8s.io/component-base/cli"
	_ "k8s.io/component-base/logs/json/register"          // --logging-format=json
	_ "k8s.io/component-base/metrics/prometheus/clientgo" // the API client's metrics
	_ "k8s.io/component-base/metrics/prometheus/version"  // the version metric
	configv1 "k8s.io/kube-scheduler/config/v1"
	"k8s.io/kubernetes/cmd/kube-scheduler/app"
	"k8s.io/kubernetes/pkg/scheduler/apis/config/scheme"

	"berth.io/berth/scheduler"
)

func main() {
	scheme.Scheme.AddTypeDefaultingFunc(&configv1.KubeSchedulerConfiguration{}, func(config any) {
		setDefaults(config.(*configv1.KubeSchedulerConfiguration))
	})
	command := app.NewSchedulerCommand(app.WithPlugin(scheduler.Name, scheduler.New))
	command.Use = name
	command.Long = `berth-scheduler is kube-scheduler with a plugin that reserves space for berth's
volumes and disks. It schedules the pods that set "schedulerName: berth-scheduler".`
	command.Flags().Lookup("leader-elect-resource-name").DefValue = name
	os.Exit(cli.Run(command))
}

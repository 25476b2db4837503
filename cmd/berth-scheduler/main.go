// Command berth-scheduler is kube-scheduler with berth's plugin. It takes the
// same flags and configuration, and differs only in its defaults.
package main

import (
	"cmp"
	"os"
	"slices"

	"k8s.io/component-base/cli"
	_ "k8s.io/component-base/logs/json/register"          // --logging-format=json
	_ "k8s.io/component-base/metrics/prometheus/clientgo" // the API client's metrics
	_ "k8s.io/component-base/metrics/prometheus/version"  // the version metric
	configv1 "k8s.io/kube-scheduler/config/v1"
	"k8s.io/kubernetes/cmd/kube-scheduler/app"
	"k8s.io/kubernetes/pkg/scheduler/apis/config/scheme"
	upstream "k8s.io/kubernetes/pkg/scheduler/apis/config/v1"
	"k8s.io/kubernetes/pkg/scheduler/framework/plugins/names"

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

// name is the default schedulerName, and that of the leader's lease.
const name = "berth-scheduler"

// weight lets the plugin's strategy outweigh the two default scores for CPU and memory.
const weight = 3

// setDefaults is upstream's defaulting for a scheduler that runs beside the stock
// one. It applies with and without a configuration file.
func setDefaults(config *configv1.KubeSchedulerConfiguration) {
	config.LeaderElection.ResourceName = cmp.Or(config.LeaderElection.ResourceName, name)
	if len(config.Profiles) == 0 {
		config.Profiles = []configv1.KubeSchedulerProfile{{}}
	}
	if len(config.Profiles) == 1 && config.Profiles[0].SchedulerName == nil {
		config.Profiles[0].SchedulerName = new(name)
	}
	upstream.SetObjectDefaults_KubeSchedulerConfiguration(config)
	for _, profile := range config.Profiles {
		enable(&profile.Plugins.MultiPoint)
	}
}

// enable adds the plugin, unless the profile has its own word on it. It goes
// ahead of VolumeBinding, whose reasons for refusing a node name no sizes.
func enable(set *configv1.PluginSet) {
	if find(set.Enabled, scheduler.Name) >= 0 || find(set.Disabled, scheduler.Name) >= 0 || find(set.Disabled, "*") >= 0 {
		return
	}
	at := find(set.Enabled, names.VolumeBinding)
	if at < 0 {
		at = len(set.Enabled)
	}
	set.Enabled = slices.Insert(set.Enabled, at, configv1.Plugin{Name: scheduler.Name, Weight: new(int32(weight))})
}

func find(plugins []configv1.Plugin, name string) int {
	return slices.IndexFunc(plugins, func(p configv1.Plugin) bool { return p.Name == name })
}

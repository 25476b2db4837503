package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/snapshot"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
)

const (
	claimKind    = "PersistentVolumeClaim"
	volumeKind   = "PersistentVolume"
	snapshotKind = "VolumeSnapshot"
	groupKind    = "VolumeGroupSnapshot"
)

// deletable is a kind, with the words for it besides its own name.
type deletable struct {
	kind       string
	words      []string
	namespaced bool
}

func deletables() []deletable {
	return []deletable{
		{"Pod", []string{"pod", "po"}, true},
		{"Deployment", []string{"deployment", "deploy"}, true},
		{"ReplicaSet", []string{"replicaset", "rs"}, true},
		{"StatefulSet", []string{"statefulset", "sts"}, true},
		{"DaemonSet", []string{"daemonset", "ds"}, true},
		{"Job", []string{"job"}, true},
		{"Service", []string{"service", "svc"}, true},
		{"ConfigMap", []string{"configmap", "cm"}, true},
		{"Secret", []string{"secret"}, true},
		{claimKind, []string{"pvc", "claim"}, true},
		{volumeKind, []string{"volume", "pv"}, false},
		{snapshotKind, []string{"volumesnapshot", "snapshot", "vs"}, true},
		{"VolumeSnapshotClass", []string{"volumesnapshotclass", "vsclass", "volumesnapshotclasses"}, false},
		{groupKind, []string{"volumegroupsnapshot", "vgs"}, true},
		{"VolumeGroupSnapshotClass", []string{"volumegroupsnapshotclass", "vgsclass", "volumegroupsnapshotclasses"}, false},
		{"SnapshotPolicy", []string{"snapshotpolicy", "snapshotpolicies"}, false},
		{"BackupPolicy", []string{"backuppolicy", "backuppolicies"}, false},
		{"Backup", []string{"backup"}, true},
		{"StorageClass", []string{"storageclass", "sc", "storageclasses"}, false},
		{"Pool", []string{"pool"}, false},
		{"ResourceClaim", []string{"resourceclaim"}, true},
		{"ResourceClaimTemplate", []string{"resourceclaimtemplate"}, true},
		{"DeviceClass", []string{"deviceclass", "deviceclasses"}, false},
		{"RuntimeClass", []string{"runtimeclass", "runtimeclasses"}, false},
		{"ResourceSlice", []string{"resourceslice"}, false},
	}
}

func kindWords() (words []string) {
	for _, d := range deletables() {
		words = append(words, d.words[0])
	}
	return words
}

func (a *app) deleteCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "delete (-f FILE... | KIND NAME...)",
		Short: "Delete objects from the running node",
		Long: `Delete objects from the running node, and wait until their pods have stopped.

Deleting by file keeps claims, snapshots and their data. Only "pvc NAME --yes" erases a
claim, "volumesnapshot NAME --yes" a snapshot, and "volume NAME --yes" what neither is bound to.
"volumegroupsnapshot NAME --yes" erases all of a group's snapshots.
A ResourceClaim that keeps its disks between pods also goes only by name, with --yes.`,
		Example: "  berth delete -f app.yaml\n  berth delete pvc data-db-0 --yes",
	}
	files, namespace := filesFlag(cmd), namespaceFlag(cmd)
	yes := cmd.Flags().Bool("yes", false, "erase the data of the claims, snapshots or volumes that are named")
	grace := cmd.Flags().Int64("grace-period", -1, "the `seconds` that pods get to stop, in place of their own")
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
		if len(args) == 0 {
			return kindWords(), cobra.ShellCompDirectiveNoFileComp
		}
		keys, _ := parseKeys([]string{args[0], "any"}, *namespace)
		return a.completeNames(cmd.Context(), keys...)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if standalone.Present(a.root) {
			_, _ = a.stateOnceStarted(cmd.Context()) // The calls below report a failure.
		}
		var request routes.Deletion
		if *grace >= 0 {
			request.GraceSeconds = grace
		}
		if len(*files) > 0 {
			set, err := a.read(append(*files, args...))
			if err != nil {
				return err
			}
			request.Keys = store.ItemsOf(set).Keys()
			_, err = a.delete(cmd.Context(), request)
			return err
		}
		if request.Keys, err = parseKeys(args, *namespace); err != nil {
			return err
		}
		return a.deleteNamed(cmd.Context(), request, *yes)
	}
	return cmd
}

// parseKeys reads "KIND NAME..." or "KIND/NAME".
func parseKeys(args []string, namespace string) (keys []manifest.Key, err error) {
	if len(args) == 1 {
		args = strings.SplitN(args[0], "/", 2)
	}
	if len(args) < 2 {
		return nil, badInput("say what to delete: -f FILE, or a kind and a name")
	}
	word := strings.ToLower(args[0])
	for _, d := range deletables() {
		words := slices.Concat(d.words, []string{strings.ToLower(d.kind)})
		if !slices.Contains(words, word) && !slices.Contains(words, strings.TrimSuffix(word, "s")) {
			continue
		}
		if !d.namespaced {
			namespace = ""
		}
		for _, name := range args[1:] {
			keys = append(keys, manifest.Key{Kind: d.kind, Namespace: namespace, Name: name})
		}
		return keys, nil
	}
	return nil, badInput("unknown kind %q; use one of %s", args[0], strings.Join(kindWords(), ", "))
}

func (a *app) deleteNamed(ctx context.Context, request routes.Deletion, yes bool) error {
	kind := request.Keys[0].Kind
	if kind == claimKind || kind == volumeKind || kind == snapshotKind || kind == groupKind {
		if err := a.confirmErasure(ctx, request.Keys, yes); err != nil {
			return err
		}
	}
	request.Erase = yes
	if kind == volumeKind {
		for _, key := range request.Keys {
			done, err := routes.EraseVolume.Call(ctx, a.root, key.Name)
			if err != nil {
				return err
			}
			fmt.Fprintln(a.stdout, "volume", key.Name, done)
		}
		return nil
	}
	outcomes, err := a.delete(ctx, request)
	if err == nil && slices.ContainsFunc(outcomes, func(o routes.Outcome) bool { return o.Done == routes.NotFound }) {
		return exitStatus(exitFailed)
	}
	return err
}

func (a *app) delete(ctx context.Context, request routes.Deletion) ([]routes.Outcome, error) {
	defer a.ifSlow("waiting for the pods to stop")()
	outcomes, err := routes.Delete.Call(ctx, a.root, request)
	a.printOutcomes(outcomes)
	return outcomes, err
}

// confirmErasure names the data that would go, and refuses without --yes.
func (a *app) confirmErasure(ctx context.Context, keys []manifest.Key, yes bool) error {
	state, err := routes.State.Call(ctx, a.root, control.Nothing{})
	volumes, unreadable := agent.Volumes(ctx, a.root)
	if err = errors.Join(err, unreadable); err != nil {
		return err
	}
	stored := state.Objects.Objects()
	for _, s := range store.List[*snapshot.VolumeSnapshot](stored) {
		if slices.Contains(keys, manifest.Key{Kind: groupKind, Namespace: s.Namespace, Name: s.Status.VolumeGroupSnapshotName}) {
			keys = append(slices.Clip(keys), manifest.KeyOf(s))
		}
	}
	for _, key := range keys {
		name := key.Name
		switch object := stored.At(key).(type) {
		case *corev1.PersistentVolumeClaim:
			name = object.Spec.VolumeName
		case *snapshot.VolumeSnapshot:
			name = object.Status.BoundVolumeSnapshotContentName
		}
		if i := slices.IndexFunc(volumes, func(v model.Volume) bool { return v.Name == name }); i >= 0 && volumes[i].IsSnapshot() {
			v := volumes[i]
			fmt.Fprintf(a.stderr, "Snapshot %s/%s is volume %s in pool %q: %s, taken at %s.\n",
				v.ClaimNamespace, v.ClaimName, v.Name, v.Pool, units.Bytes(v.SizeBytes), v.SnapshotTime.Format(time.RFC3339))
		} else if i >= 0 {
			v := volumes[i]
			// The use of a raw or missing volume is not known, and must not pass for none.
			fmt.Fprintf(a.stderr, "Claim %s/%s has volume %s in pool %q: %s, of which %s is used.\n",
				v.ClaimNamespace, v.ClaimName, v.Name, v.Pool, units.Bytes(v.SizeBytes), cmp.Or(usedBytes(v), "an unknown part"))
		}
	}
	if !yes {
		return badInput("this erases data for good; add --yes to go ahead")
	}
	return nil
}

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
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/api/validate/content"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/repository"
)

// restoreOptions are the flags of berth backup restore.
type restoreOptions struct {
	all, dryRun                  bool
	claim, as, class, size, node string
}

func (a *app) backupRestoreCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "restore BACKUP | --all", Short: "Make new claims from a backup, or from the newest of each", Args: cobra.MaximumNArgs(1),
		Long: `Make new claims from a backup. They have the names, labels, sizes and classes of those that were
backed up. A claim that exists is never overwritten: delete it first, or use --as.

It returns once the data is restored and verified. In a cluster, a claim whose class waits for a
pod is filled only once a pod uses it, unless you give --node.`,
		Example: "  berth backup restore data-db-0-20270102-020000 --claim data-db-0 --as yesterday\n  berth backup restore --all",
	}
	var o restoreOptions
	cmd.Flags().BoolVar(&o.all, "all", false, "restore the newest backup of every claim, in every namespace unless one is named")
	cmd.Flags().BoolVar(&o.dryRun, "dry-run", false, "only say what would be restored")
	cmd.Flags().StringVar(&o.claim, "claim", "", "restore only the claim of this `name`")
	cmd.Flags().StringVar(&o.as, "as", "", "give the one claim this `name`")
	cmd.Flags().StringVar(&o.size, "size", "", "give the one claim this `size`")
	cmd.Flags().StringVar(&o.class, "class", "", "use the StorageClass of this `name`")
	cmd.Flags().StringVar(&o.node, "node", "", "in a cluster, restore at once on the node of this `name`")
	for _, flag := range []string{"claim", "as", "size"} {
		cmd.MarkFlagsMutuallyExclusive("all", flag)
	}
	return a.onBackupSite(cmd, oneNamespace, func(ctx context.Context, s backupScope, args []string) error {
		switch size, err := resource.ParseQuantity(o.size); {
		case o.size != "" && (err != nil || size.Sign() <= 0):
			return badInput("--size: %q is not a size, such as 10Gi", o.size)
		case o.as != "" && len(content.IsDNS1123Subdomain(o.as)) > 0:
			return badInput("--as: %q cannot be the name of a claim", o.as)
		case o.all == (len(args) == 1):
			return badInput("name one backup, or give --all")
		case o.all:
			return a.restoreAll(ctx, s, o)
		}
		b, err := s.find(ctx, args[0])
		if err != nil {
			return err
		}
		return a.restore(ctx, s.site, b, o)
	})
}

// restoreAll restores each claim from the newest backup that has it.
func (a *app) restoreAll(ctx context.Context, s backupScope, o restoreOptions) error {
	all, err := s.list(ctx, s.namespace)
	if err == nil && len(all) == 0 {
		return errors.New("there is no backup to restore")
	}
	// newest has, by namespace and name, the volume of each claim that has been dealt with, or "" once an earlier one has been mentioned.
	newest := map[string]string{}
	for _, b := range slices.Backward(all) {
		var fresh []string
		for _, c := range b.Claims {
			switch volume, seen := newest[b.Namespace+"/"+c.Name]; {
			case !seen:
				fresh, newest[b.Namespace+"/"+c.Name] = append(fresh, c.Name), c.Volume
			case volume != "" && volume != c.Volume:
				newest[b.Namespace+"/"+c.Name] = ""
				a.notify(fmt.Sprintf("claim %s/%s had another volume until backup %s; if it began again empty, restore that one instead", b.Namespace, c.Name, b.Name))
			}
		}
		var failed error
		if len(fresh) == len(b.Claims) && ctx.Err() == nil {
			failed = a.restore(ctx, s.site, b, o)
		} else if len(fresh) > 0 {
			failed = fmt.Errorf("%s is not restored, since this is its last backup and its pod's other claims have later ones; if you want it, restore it by name with --claim", strings.Join(fresh, ", "))
		}
		if failed != nil {
			err = errors.Join(err, fmt.Errorf("backup %s/%s: %v", b.Namespace, b.Name, failed)) //nolint:errorlint // Others may have been restored.
		}
	}
	return cmp.Or(ctx.Err(), err)
}

// restore makes a backup's claims. It makes none if another claim has the name of any.
func (a *app) restore(ctx context.Context, site backupSite, b shelved, o restoreOptions) error {
	record, err := b.shelf.Record(ctx, b.Backup)
	if err != nil {
		return err
	}
	chosen, err := chooseClaims(record, o.claim)
	if err != nil {
		return err
	} else if len(chosen) > 1 && o.as+o.size != "" {
		return badInput("the backup has several claims; name the one for --as or --size with --claim")
	}
	objects, err := site.backups(ctx, b.Namespace)
	if err != nil {
		return err
	}
	existing, err := site.claims(ctx, b.Namespace)
	if err != nil {
		return err
	}
	object := objectFor(b, objects)
	var claims []*corev1.PersistentVolumeClaim
	var names []string
	for _, c := range chosen {
		claim, err := o.claimFor(ctx, site, object, c)
		if err != nil {
			return err
		}
		switch i := slices.IndexFunc(existing, func(other *corev1.PersistentVolumeClaim) bool { return other.Name == claim.Name }); {
		case i < 0:
			claims, names = append(claims, claim), append(names, claim.Name)
		case o.all && existing[i].Spec.VolumeName != "" && restoredFrom(existing[i], object):
			fmt.Fprintf(a.stdout, "claim %s/%s was restored from %s before\n", claim.Namespace, claim.Name, object.Name)
		case existing[i].Spec.VolumeName == "" && restoredFrom(existing[i], object):
			return badInput("claim %s/%s is left from a restore that has failed or is still under way; see berth jobs, and delete the claim to try again", claim.Namespace, claim.Name)
		default:
			return badInput("claim %s/%s exists, and is never overwritten; delete it first, or restore it under another name with --as", claim.Namespace, claim.Name)
		}
	}
	outcome := "would be restored"
	if len(claims) > 0 && !o.dryRun {
		defer a.showJobs(ctx, site, model.JobRestore, b.Namespace, names...)()
		if outcome, err = fill(ctx, site, object, claims, o.node); ctx.Err() != nil {
			return fmt.Errorf("interrupted; a restore that has begun goes on, unless you delete its claim: %w", ctx.Err())
		} else if err != nil {
			return err
		}
	}
	for _, name := range names {
		fmt.Fprintf(a.stdout, "claim %s/%s %s from %s, taken at %s\n", b.Namespace, name, outcome, printable(b.Name), b.Time.Format(time.RFC3339))
	}
	return nil
}

func fill(ctx context.Context, site backupSite, object *v1alpha1.Backup, claims []*corev1.PersistentVolumeClaim, node string) (outcome string, _ error) {
	found, err := site.run(ctx, object)
	if err != nil {
		return "", err
	} else if found.Status.Phase != v1alpha1.BackupSucceeded {
		return "", errors.Join(errors.New(printable(found.Status.Message)), site.delete(ctx, found))
	}
	filled, err := site.restore(ctx, claims, node)
	if !filled {
		return "is created, and when a pod first uses it will be filled", err
	}
	return "is restored and verified", err
}

// objectFor returns the Backup that stands for one in a repository, or a new one that would.
func objectFor(b shelved, objects []*v1alpha1.Backup) *v1alpha1.Backup {
	if i := slices.IndexFunc(objects, func(o *v1alpha1.Backup) bool {
		return o.Status.ID == b.ID && o.Status.Phase == v1alpha1.BackupSucceeded && o.Status.Policy == b.shelf.policy.Name &&
			slices.EqualFunc(o.Status.Claims, b.Claims, func(c v1alpha1.BackupClaim, part repository.Part) bool { return c.Snapshot == part.Snapshot }) // A repair changes them.
	}); i >= 0 {
		return objects[i]
	}
	name := b.Name
	for n := 1; slices.ContainsFunc(objects, func(o *v1alpha1.Backup) bool { return o.Name == name }); n++ {
		name = fmt.Sprintf("%s-%d", b.ID, n)
	}
	return backup.Named(b.Namespace, name, v1alpha1.BackupSpec{ID: b.ID, Policy: b.shelf.policy.Name})
}

func restoredFrom(claim *corev1.PersistentVolumeClaim, object *v1alpha1.Backup) bool {
	source, _ := placement.DataSourceOf(claim)
	return source != nil && source.Backup && source.Name == object.Name && object.UID != ""
}

func (o restoreOptions) claimFor(ctx context.Context, site backupSite, object *v1alpha1.Backup, c v1alpha1.BackupClaim) (*corev1.PersistentVolumeClaim, error) {
	c.Class = cmp.Or(o.class, c.Class)
	if has, err := site.hasClass(ctx, cmp.Or(c.Class, "-")); err != nil {
		return nil, err
	} else if !has && c.Class != "" {
		return nil, badInput("claim %q: there is no StorageClass %q of berth's; apply that, or give another with --class", c.Name, c.Class)
	}
	claim := backup.ClaimFor(object, c)
	if claim.Name = cmp.Or(o.as, c.Name); o.size != "" {
		claim.Spec.Resources.Requests[corev1.ResourceStorage] = resource.MustParse(o.size)
	}
	return claim, nil
}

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
	"k8s.io/apimachinery/pkg/api/validate/content"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/restic"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/model/schedule"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/storage/repository"
)

func (a *app) backupCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "backup", Short: "Take, list, restore and verify backups", SuggestFor: []string{"backups", "restore"}, Args: cobra.NoArgs,
		Long: `Work with the backups of a BackupPolicy. All of these but "now" read the policy's Secret,
and run restic where you run them, so that machine must be able to reach the repository.`,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(a.backupNowCommand(), a.backupListCommand(), a.backupRestoreCommand(), a.backupFetchCommand(), a.backupVerifyCommand(), a.backupForgetCommand())
	return cmd
}

// backupScope is what a subcommand works on.
type backupScope struct {
	site   backupSite
	policy string
	// namespace is the one that was named, if any, and usual the default.
	namespace, usual string
}

func (s backupScope) home() string { return cmp.Or(s.namespace, s.usual) }

// onBackupSite gives a subcommand its body, and the flags that all have.
func (a *app) onBackupSite(cmd *cobra.Command, namespaceUsage string, run func(context.Context, backupScope, []string) error) *cobra.Command {
	var scope backupScope
	cmd.Flags().StringVarP(&scope.namespace, "namespace", "n", "", namespaceUsage)
	cmd.Flags().StringVar(&scope.policy, "policy", "", "use only the BackupPolicy of this `name`")
	body := func(ctx context.Context, site backupSite, usual string, args []string) error {
		if scope.site, scope.usual = site, usual; len(content.IsDNS1123Label(scope.home())) > 0 {
			return badInput("--namespace: %q is not the name of a namespace", scope.home())
		}
		return run(ctx, scope, args)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return body(cmd.Context(), machineSite{a}, metav1.NamespaceDefault, args)
	}
	a.orOnCluster(cmd, func(ctx context.Context, client *kube.Client, namespace string, args []string) error {
		return body(ctx, clusterSite{a, client}, namespace, args)
	})
	return cmd
}

const (
	oneNamespace  = "the `namespace` (default: the kubeconfig's, or else default)"
	allNamespaces = "look only in this `namespace`"
)

func (a *app) backupNowCommand() *cobra.Command {
	return a.onBackupSite(&cobra.Command{
		Use: "now CLAIM", Short: "Back up a claim, with the other claims of its pod, and wait for that", Example: "  berth backup now data-db-0", Args: cobra.ExactArgs(1),
	}, oneNamespace, func(ctx context.Context, s backupScope, args []string) error {
		claims, err := s.site.claims(ctx, s.home())
		if err != nil {
			return err
		}
		i := slices.IndexFunc(claims, func(c *corev1.PersistentVolumeClaim) bool { return c.Name == args[0] })
		if i < 0 {
			return badInput("namespace %q has no claim %q", s.home(), args[0])
		} else if claims[i].Spec.VolumeName == "" {
			return badInput("claim %q has no volume yet", args[0])
		}
		policies, err := s.site.policies(ctx)
		if err != nil {
			return err
		}
		policy, err := backup.Choose(policies, s.policy, fmt.Sprintf("claim %q", args[0]), func(p *v1alpha1.BackupPolicy) bool { return schedule.Selects(p.Spec.Claims, claims[i]) })
		if err != nil {
			return control.BadInput(err)
		}
		return a.backUp(ctx, s.site, s.home(), args[0], policy.Name)
	})
}

func (a *app) backUp(ctx context.Context, site backupSite, namespace, claim, policy string) error {
	asked := backup.New(namespace, claim, policy, time.Now())
	stop := a.showJobs(ctx, site, model.JobBackup, namespace, claim)
	b, err := site.run(ctx, asked)
	switch stop(); {
	case errors.Is(err, model.ErrConflict) && async.Sleep(ctx, time.Second) == nil: // Another has this second's name.
		return a.backUp(ctx, site, namespace, claim, policy)
	case errors.Is(err, context.Canceled):
		return fmt.Errorf("interrupted; Backup %s goes on, unless you delete it", asked.Name)
	case err != nil:
		return err
	case b.Status.Phase == v1alpha1.BackupFailed:
		return fmt.Errorf("backup %s has failed: %s", b.Name, printable(b.Status.Message))
	}
	var added int64
	for _, c := range b.Status.Claims {
		added += c.AddedBytes
	}
	_, err = fmt.Fprintf(a.stdout, "backup %s of %s is stored, and added %s to the repository\n", b.Name, strings.Join(backup.Names(b.Status.Claims), ", "), units.Bytes(added))
	return err
}

// showJobs shows the progress of the jobs of a kind for any of these claims, until stop.
func (a *app) showJobs(ctx context.Context, site backupSite, kind model.JobKind, namespace string, claims ...string) (stop func()) {
	return async.Start(ctx, func(ctx context.Context) {
		bar := a.newProgressBar()
		defer bar.end()
		for async.Sleep(ctx, time.Second) == nil {
			jobs, _ := site.jobs(ctx) // Progress is a courtesy.
			if i := slices.IndexFunc(jobs, func(j model.Job) bool {
				names, ours := strings.CutPrefix(j.Subject, "claim "+namespace+"/")
				return j.Kind == kind && ours && slices.ContainsFunc(strings.Split(names, ", "), func(name string) bool { return slices.Contains(claims, name) })
			}); i >= 0 {
				bar.show(strings.ToLower(string(kind))+" of "+jobs[i].Subject, jobs[i].DoneBytes, jobs[i].TotalBytes)
			}
		}
	})
}

func (a *app) backupListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the whole backups that the repositories have", Args: cobra.NoArgs}
	output := outputFlag(cmd)
	return a.onBackupSite(cmd, allNamespaces, func(ctx context.Context, s backupScope, _ []string) error {
		all, err := s.list(ctx, s.namespace)
		if err != nil && all == nil {
			return err
		}
		type c = column[shelved]
		each := func(text func(repository.Part) string) func(shelved) string {
			return func(b shelved) string {
				var cells []string
				for _, part := range b.Claims {
					cells = append(cells, text(part))
				}
				return strings.Join(cells, ",")
			}
		}
		return errors.Join(err, list(a.stdout, *output, all,
			c{title: "NAMESPACE", cell: func(b shelved) string { return b.Namespace }},
			c{title: "BACKUP", cell: func(b shelved) string { return b.Name }},
			c{title: "CLAIMS", cell: each(func(p repository.Part) string { return p.Name })},
			c{title: "SIZE", cell: each(func(p repository.Part) string { return units.Bytes(p.SizeBytes) })},
			c{title: "TAKEN", cell: func(b shelved) string { return b.Time.Format(time.RFC3339) }},
			c{title: "AGE", cell: func(b shelved) string { return duration.HumanDuration(time.Since(b.Time)) }},
			c{title: "ID", cell: func(b shelved) string { return b.ID }},
			c{title: "POLICY", cell: func(b shelved) string { return b.Policy }, wide: true},
			c{title: "ADDED", cell: each(func(p repository.Part) string { return units.Bytes(p.AddedBytes) }), wide: true},
			c{title: "RESTIC", cell: each(func(p repository.Part) string { return fmt.Sprintf("%.8s", p.Snapshot) }), wide: true},
		))
	})
}

func (a *app) backupVerifyCommand() *cobra.Command {
	return a.onBackupSite(&cobra.Command{
		Use: "verify", Short: "Read all that the repositories have, and report any damage", Args: cobra.NoArgs,
		Long: `Read all that the repositories have, and exit with 1 if any is damaged, or lacks a backup
that has succeeded. Backups and restores of a namespace wait while its repository is being read.`,
	}, allNamespaces, func(ctx context.Context, s backupScope, _ []string) error {
		shelves, err := s.shelves(ctx, s.namespace)
		if err == nil && len(shelves) == 0 {
			return errors.New("there is no backup to verify")
		}
		for _, shelf := range shelves {
			count, failed := verifyShelf(ctx, s.site, shelf)
			if failed != nil {
				err = errors.Join(err, fmt.Errorf("namespace %s: %w", shelf.Namespace, failed))
			} else {
				fmt.Fprintf(a.stdout, "%s is sound (backups: %d)\n", shelf.Location(), count)
			}
		}
		return err
	})
}

func verifyShelf(ctx context.Context, site backupSite, shelf shelf) (count int, _ error) {
	// The objects are read before and after, since backups may be taken and expire meanwhile.
	before, err := site.backups(ctx, shelf.Namespace)
	if err != nil {
		return 0, err
	}
	listed, gone := shelf.List(ctx)
	if gone != nil && !errors.Is(gone, restic.ErrNoRepository) {
		return 0, gone
	}
	after, err := site.backups(ctx, shelf.Namespace)
	for _, b := range before {
		kept := func(other *v1alpha1.Backup) bool {
			return other.Status.ID == b.Status.ID && other.Status.Phase == v1alpha1.BackupSucceeded
		}
		if (b.Spec.ID == "" || gone != nil) && kept(b) && slices.ContainsFunc(after, kept) && b.Status.Repository == shelf.policy.Spec.Repository &&
			!slices.ContainsFunc(listed, func(l repository.Backup) bool { return l.ID == b.Status.ID }) {
			err = errors.Join(err, fmt.Errorf("backup %s is missing from the repository, or is no longer whole", b.Name))
		}
	}
	if gone != nil {
		return 0, errors.Join(gone, err)
	}
	return len(listed), errors.Join(err, shelf.Verify(ctx))
}

func (a *app) backupFetchCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "fetch BACKUP PATH", Short: "Write one file of a backup to standard output, or a directory as a tar archive", Args: cobra.ExactArgs(2),
		Long:    "Write one file of a backup to standard output, or a directory as a tar archive.\nPATH starts at the volume's root, and not at the container's.",
		Example: "  berth backup fetch data-db-0-20270102-020000 pgdata/postgresql.conf > postgresql.conf",
	}
	claim := cmd.Flags().String("claim", "", "the claim of this `name`, if the backup has several")
	return a.onBackupSite(cmd, oneNamespace, func(ctx context.Context, s backupScope, args []string) error {
		b, err := s.find(ctx, args[0])
		if err != nil {
			return err
		}
		record, err := b.shelf.Record(ctx, b.Backup)
		if err != nil {
			return err
		}
		chosen, err := chooseClaims(record, *claim)
		switch {
		case err != nil:
			return err
		case len(chosen) > 1:
			return badInput("the backup has the claims %s; name one with --claim", strings.Join(backup.Names(chosen), ", "))
		case !backup.AsFiles(chosen[0]):
			return badInput("claim %q is raw or encrypted, so its backup has no files; restore it instead", chosen[0].Name)
		}
		return b.shelf.Dump(ctx, chosen[0].Snapshot, "/"+args[1], a.stdout)
	})
}

// chooseClaims returns a backup's claim of that name, or with no name all.
func chooseClaims(record repository.Record, name string) ([]v1alpha1.BackupClaim, error) {
	chosen := slices.DeleteFunc(slices.Clone(record.Claims), func(c v1alpha1.BackupClaim) bool { return name != "" && c.Name != name })
	if len(chosen) == 0 {
		return nil, badInput("--claim: the backup has %s, and no %q", strings.Join(backup.Names(record.Claims), ", "), name)
	}
	return chosen, nil
}

func (a *app) backupForgetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "forget BACKUP --yes", Short: "Erase a backup from its repository", Args: cobra.ExactArgs(1),
		Long: "Erase a backup from its repository. Unlike a policy, this also erases the last backup of a claim.",
	}
	yes := cmd.Flags().Bool("yes", false, "erase it")
	return a.onBackupSite(cmd, oneNamespace, func(ctx context.Context, s backupScope, args []string) error {
		b, err := s.find(ctx, args[0])
		if err != nil {
			return err
		} else if !*yes {
			var names []string
			for _, c := range b.Claims {
				names = append(names, c.Name)
			}
			return badInput("this would erase backup %s of %s, taken at %s; add --yes", b.Name, printable(strings.Join(names, ", ")), b.Time.Format(time.RFC3339))
		}
		objects, err := s.site.backups(ctx, b.Namespace)
		// The objects go first, so that none says that it is there when it is not.
		for _, object := range objects {
			if object.Status.ID == b.ID {
				err = errors.Join(err, s.site.delete(ctx, object))
			}
		}
		if err == nil {
			err = b.shelf.Remove(ctx, b.Backup)
		}
		if err == nil {
			fmt.Fprintln(a.stdout, "backup", printable(b.Name), "erased")
		}
		return err
	})
}

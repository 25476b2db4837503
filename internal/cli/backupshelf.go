package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/validate/content"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/restic"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/storage/repository"
)

// shelf is a namespace's repository, with a policy that reaches it.
type shelf struct {
	repository.Repository
	policy *v1alpha1.BackupPolicy
}

// shelves returns the repositories of one namespace, or of all, also if it fails for some policy. Each comes once, though policies may share it.
func (s backupScope) shelves(ctx context.Context, namespace string) (shelves []shelf, _ error) {
	policies, err := s.site.policies(ctx)
	if err != nil {
		return nil, err
	}
	policies = slices.DeleteFunc(policies, func(p *v1alpha1.BackupPolicy) bool { return s.policy != "" && p.Name != s.policy })
	if len(policies) == 0 {
		return nil, badInput("there is no BackupPolicy%s; apply one that names the repository, and its Secret", strings.TrimSuffix(" "+s.policy, " "))
	}
	program, _, err := restic.Find(ctx)
	if err != nil {
		return nil, err
	}
	objects, err := s.site.backups(ctx, namespace)
	for _, policy := range policies {
		vault, failed := s.vault(ctx, policy)
		if failed != nil {
			err = errors.Join(err, failed)
			continue
		}
		open := func(namespace string) repository.Repository {
			return repository.New(restic.Program{Path: program}, vault.For(namespace))
		}
		namespaces, failed := namespacesOf(ctx, policy, open, objects, namespace)
		if failed != nil {
			err = errors.Join(err, fmt.Errorf("BackupPolicy %q: %w", policy.Name, failed))
		}
		for _, name := range namespaces {
			if (namespace == "" || name == namespace) && backup.Covers(policy, name) && len(content.IsDNS1123Label(name)) == 0 &&
				!slices.ContainsFunc(shelves, func(other shelf) bool { return other.Address == vault.Address && other.Namespace == name }) {
				shelves = append(shelves, shelf{open(name), policy})
			}
		}
	}
	return shelves, err
}

// namespacesOf returns those that have or should have a repository of a policy's. It also tries one that is named.
func namespacesOf(ctx context.Context, policy *v1alpha1.BackupPolicy, open func(namespace string) repository.Repository, objects []*v1alpha1.Backup, named string) ([]string, error) {
	namespaces, err := open(backup.IndexName).Namespaces(ctx)
	if err != nil && !errors.Is(err, restic.ErrNoRepository) {
		return namespaces, err
	}
	for _, b := range objects {
		if b.Status.Phase == v1alpha1.BackupSucceeded && b.Status.Repository == policy.Spec.Repository {
			namespaces = append(namespaces, b.Namespace)
		}
	}
	if named != "" && !slices.Contains(namespaces, named) && open(named).Reach(ctx) == nil {
		namespaces = append(namespaces, named)
	}
	return namespaces, err
}

func (s backupScope) vault(ctx context.Context, policy *v1alpha1.BackupPolicy) (vault backup.Vault, _ error) {
	secret, err := s.site.secret(ctx, policy.Spec.SecretRef)
	if err == nil {
		vault, err = backup.Open(policy.Spec.Repository, secret.Data)
	}
	if err != nil {
		return vault, badInput("BackupPolicy %q: %w", policy.Name, err)
	}
	return vault, nil
}

// shelved is a backup, with its repository.
type shelved struct {
	repository.Backup
	shelf shelf
}

// list returns the backups that can be read, the oldest first, also if it fails for some repository.
func (s backupScope) list(ctx context.Context, namespace string) (all []shelved, _ error) {
	shelves, err := s.shelves(ctx, namespace)
	for _, shelf := range shelves {
		backups, failed := shelf.List(ctx)
		err = errors.Join(err, failed)
		for _, b := range backups {
			all = append(all, shelved{b, shelf})
		}
	}
	slices.SortStableFunc(all, func(a, b shelved) int { return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), a.Time.Compare(b.Time)) })
	return all, err
}

// find returns the backup that has a name or an ID.
func (s backupScope) find(ctx context.Context, name string) (shelved, error) {
	all, err := s.list(ctx, s.home())
	switch all = slices.DeleteFunc(all, func(b shelved) bool { return b.Name != name && b.ID != name }); {
	case len(all) == 0 && err != nil:
		return shelved{}, err
	case len(all) == 0:
		return shelved{}, badInput("namespace %q has no backup %q; berth backup list shows those that there are", s.home(), name)
	case len(all) > 1:
		return shelved{}, badInput("several backups have the name %q; give its ID, or --policy", name)
	}
	return all[0], nil
}

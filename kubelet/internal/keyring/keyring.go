// Package keyring finds an image's credentials in a pod's pull secrets. It never
// offers one to a registry that it was not written for, or puts one in an error.
package keyring

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

type entry struct {
	Username      string `json:"username"`
	Password      string `json:"password"`
	Auth          string `json:"auth"`
	IdentityToken string `json:"identitytoken"`
}

// Lookup returns the credentials to try for an image: each secret's in turn,
// the most specific first.
func Lookup(image string, secrets []*corev1.Secret) (found []*runtimeapi.AuthConfig, err error) {
	if len(secrets) == 0 {
		return nil, nil
	}
	reference, err := name.ParseReference(image)
	if err != nil {
		return nil, err
	}
	for _, secret := range secrets {
		entries, err := parse(secret)
		if err != nil {
			return nil, fmt.Errorf("pull secret %q: %w", secret.Name, err)
		}
		longestFirst := func(a, b string) int { return cmp.Or(cmp.Compare(len(b), len(a)), cmp.Compare(a, b)) }
		for _, key := range slices.SortedFunc(maps.Keys(entries), longestFirst) {
			if !covers(key, reference.Context()) {
				continue
			}
			auth, err := entries[key].credentials()
			if err != nil {
				return nil, fmt.Errorf("pull secret %q: %s: %w", secret.Name, key, err)
			}
			found = append(found, auth)
		}
	}
	return found, nil
}

func parse(secret *corev1.Secret) (map[string]entry, error) {
	var file struct {
		Auths map[string]entry `json:"auths"`
	}
	var err error
	switch secret.Type {
	case corev1.SecretTypeDockerConfigJson:
		err = json.Unmarshal(secret.Data[corev1.DockerConfigJsonKey], &file)
	case corev1.SecretTypeDockercfg:
		err = json.Unmarshal(secret.Data[corev1.DockerConfigKey], &file.Auths)
	default:
		return nil, fmt.Errorf("its type is %s, not %s", secret.Type, corev1.SecretTypeDockerConfigJson)
	}
	if err != nil {
		return nil, errors.New("it does not hold a Docker configuration")
	}
	return file.Auths, nil
}

func (e entry) credentials() (*runtimeapi.AuthConfig, error) {
	if e.Auth != "" {
		pair, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(e.Auth, "=\r\n"))
		var ok bool
		if e.Username, e.Password, ok = strings.Cut(string(pair), ":"); err != nil || !ok {
			return nil, errors.New("auth is not user:password in base64")
		}
	}
	return &runtimeapi.AuthConfig{Username: e.Username, Password: e.Password, IdentityToken: e.IdentityToken}, nil
}

// covers reports whether a key, such as "https://*.example.com:5000/team",
// applies to a repository. A glob stays within one label of the host.
func covers(key string, repository name.Repository) bool {
	if _, rest, hasScheme := strings.Cut(key, "://"); hasScheme {
		key = rest
	}
	host, prefix, _ := strings.Cut(strings.TrimSuffix(key, "/"), "/")
	if prefix == "v1" || prefix == "v2" {
		prefix = ""
	}
	if registry, err := name.NewRegistry(host, name.StrictValidation); err == nil {
		host = registry.RegistryStr()
	}
	labels := strings.NewReplacer(".", "/", ":", "/:", "[", "", "]", "")
	matches, _ := path.Match(labels.Replace(host), labels.Replace(repository.RegistryStr()))
	return matches && (prefix == "" || strings.HasPrefix(repository.RepositoryStr()+"/", prefix+"/"))
}

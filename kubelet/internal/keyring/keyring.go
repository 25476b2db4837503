// Package keyring finds an image's credentials in a pod's pull secrets and the node's Docker
// configuration. It never offers one to a registry that it was not written for, or puts one in an error.
package keyring

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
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
// the most specific first. It passes over a secret that is not a registry's.
func Lookup(image string, secrets []*corev1.Secret) (found []*runtimeapi.AuthConfig, err error) {
	for _, secret := range secrets {
		var more []*runtimeapi.AuthConfig
		switch secret.Type {
		case corev1.SecretTypeDockerConfigJson:
			more, err = find(image, secret.Data[corev1.DockerConfigJsonKey], false)
		case corev1.SecretTypeDockercfg:
			more, err = find(image, secret.Data[corev1.DockerConfigKey], true)
		}
		if err != nil {
			return nil, fmt.Errorf("pull secret %q: %w", secret.Name, err)
		}
		found = append(found, more...)
	}
	return found, nil
}

// NodeFiles returns where a node may keep its own credentials, in the order in which upstream's kubelet looks.
func NodeFiles(kubeletDir string) []string {
	home, _ := os.UserHomeDir() // A service has none, and gets the root directory.
	home = filepath.Join("/", home)
	return []string{
		filepath.Join(kubeletDir, "config.json"), filepath.Join(home, ".docker/config.json"), "/.docker/config.json",
		filepath.Join(kubeletDir, legacyName), filepath.Join(home, legacyName), "/" + legacyName,
	}
}

// legacyName is that of Docker's first format, which has the entries at its top.
const legacyName = ".dockercfg"

// OfNode is Lookup in the first of the files that is sound. Its error names those before it that are not.
func OfNode(image string, paths []string) (found []*runtimeapi.AuthConfig, faults error) {
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err == nil {
			if found, err = find(image, text, filepath.Base(path) == legacyName); err == nil {
				break
			}
		}
		if !errors.Is(err, fs.ErrNotExist) {
			faults = errors.Join(faults, fmt.Errorf("%s: %w", path, err))
		}
	}
	return found, faults
}

func find(image string, text []byte, legacy bool) (found []*runtimeapi.AuthConfig, _ error) {
	reference, err := name.ParseReference(image)
	if err != nil {
		return nil, err
	}
	var file struct {
		Auths map[string]entry `json:"auths"`
	}
	var into any = &file
	if legacy {
		into = &file.Auths
	}
	if json.Unmarshal(text, into) != nil {
		return nil, errors.New("it does not hold a Docker configuration")
	}
	longestFirst := func(a, b string) int { return cmp.Or(cmp.Compare(len(b), len(a)), cmp.Compare(a, b)) }
	for _, key := range slices.SortedFunc(maps.Keys(file.Auths), longestFirst) {
		// Docker leaves an entry empty if a helper program has its credentials.
		if file.Auths[key] == (entry{}) || !covers(key, reference.Context()) {
			continue
		}
		auth, err := file.Auths[key].credentials()
		if err != nil {
			return nil, fmt.Errorf("%s: %w", key, err)
		}
		found = append(found, auth)
	}
	return found, nil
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

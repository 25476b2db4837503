// Package backup decides what a BackupPolicy means: where its repositories are, which claims are
// backed up together, what is due and what has expired. It does no I/O.
package backup

import (
	"crypto/ecdh"
	"crypto/hpke"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// Backend is a kind of repository.
type Backend string

// The backends. restic has others, of which some run programs.
const (
	Directory Backend = "directory"
	S3        Backend = "s3"
	SFTP      Backend = "sftp"
)

// The keys of a policy's Secret.
const (
	PasswordKey   = "password"
	AccessKeyID   = "AWS_ACCESS_KEY_ID"
	SecretKey     = "AWS_SECRET_ACCESS_KEY"
	SessionToken  = "AWS_SESSION_TOKEN"
	RegionKey     = "AWS_DEFAULT_REGION"
	AuthorityKey  = "ca.crt"
	PrivateKey    = corev1.SSHAuthPrivateKey
	KnownHostsKey = "known_hosts"
)

// IndexName is that of the repository which lists the others. No namespace can have it.
const IndexName = "_namespaces"

// plainName keeps a user or a host from being taken for an option of ssh.
var plainName = regexp.MustCompile(`^[a-zA-Z0-9_:][a-zA-Z0-9_.:-]*$`)

// BackendOf checks a policy's repository. Its error never quotes that, which may have a password by mistake.
func BackendOf(repository string) (Backend, error) {
	if strings.ContainsFunc(repository, func(r rune) bool { return r < ' ' }) || slices.Contains(strings.Split(repository, "/"), "..") {
		return "", errors.New("it has a control character, or .. in its path")
	}
	if path.IsAbs(repository) && path.Clean(repository) != "/" {
		return Directory, nil
	}
	address, isS3 := strings.CutPrefix(repository, "s3:")
	u, err := url.Parse(address)
	if err == nil && plainName.MatchString(u.Hostname()) && strings.Trim(u.Path, "/") != "" && !strings.ContainsAny(address, "?#%") {
		_, hasPassword := u.User.Password()
		switch {
		case hasPassword:
			return "", errors.New("it has a password; put credentials in the Secret")
		case isS3 && (u.Scheme == "http" || u.Scheme == "https") && u.User == nil:
			return S3, nil
		case !isS3 && u.Scheme == "sftp" && plainName.MatchString(u.User.Username()):
			return SFTP, nil
		}
	}
	return "", errors.New("use s3:https://HOST/BUCKET/PATH, sftp://USER@HOST/PATH or a directory's absolute path")
}

// Place is where a policy's repositories are, and what gets into that.
type Place struct {
	Backend Backend `json:"backend"`
	Address string  `json:"address"`
	// Credentials are the Secret's entries, but for the password.
	Credentials map[string]string `json:"credentials,omitempty"`
}

// Vault opens all the repositories of a policy.
type Vault struct {
	Place
	password string
}

// Open checks a policy's repository and Secret. No error has a value of either.
func Open(repository string, secret map[string][]byte) (Vault, error) {
	backend, err := BackendOf(repository)
	if err != nil {
		return Vault{}, fmt.Errorf("spec.repository: %w", err)
	}
	v := Vault{Place: Place{backend, strings.TrimRight(repository, "/"), map[string]string{}}}
	known := []string{PasswordKey, AccessKeyID, SecretKey, SessionToken, RegionKey, AuthorityKey, PrivateKey, KnownHostsKey}
	for _, key := range slices.Sorted(maps.Keys(secret)) {
		if !slices.Contains(known, key) {
			return Vault{}, fmt.Errorf("its Secret has the key %q; berth takes only %s", key, strings.Join(known, ", "))
		}
		// A value that comes from a file has that file's line ends.
		v.Credentials[key] = strings.TrimRight(strings.ReplaceAll(string(secret[key]), "\r\n", "\n"), "\n")
	}
	// Without keys, an S3 client would use the node's own cloud identity.
	for _, key := range append(map[Backend][]string{S3: {AccessKeyID, SecretKey}, SFTP: {PrivateKey, KnownHostsKey}}[backend], PasswordKey) {
		if v.Credentials[key] == "" {
			return Vault{}, fmt.Errorf("its Secret has no %s", key)
		}
	}
	v.password = v.Credentials[PasswordKey]
	delete(v.Credentials, PasswordKey)
	return v, nil
}

// Access opens one namespace's repository, and the index.
type Access struct {
	Place
	Namespace     string `json:"namespace"`
	Password      string `json:"password"`
	IndexPassword string `json:"indexPassword"`
}

// For returns the access to a namespace's repository, from which no other's password follows.
func (v Vault) For(namespace string) Access {
	derive := func(name string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(name+":"+v.password))) }
	return Access{v.Place, namespace, derive(namespace), derive(IndexName)}
}

// Index returns the access to the repository that lists the namespaces.
func (a Access) Index() Access { return Access{a.Place, IndexName, a.IndexPassword, a.IndexPassword} }

// Location returns the repository's address.
func (a Access) Location() string { return a.Address + "/" + a.Namespace }

// Key is what an agent is sent credentials with. It is never stored.
type Key struct{ private hpke.PrivateKey }

// NewKey makes one.
func NewKey() (Key, error) {
	private, err := kem().GenerateKey()
	return Key{private}, err
}

// Public returns what Seal takes.
func (k Key) Public() []byte { return k.private.PublicKey().Bytes() }

// Seal encrypts the access, so that only the holder of a Key can read it, and only for that order.
func (a Access) Seal(public []byte, order string) ([]byte, error) {
	key, err := kem().NewPublicKey(public)
	if err != nil {
		return nil, err
	}
	text, err := json.Marshal(a)
	if err != nil {
		return nil, err
	}
	return hpke.Seal(key, hpke.HKDFSHA256(), hpke.AES256GCM(), []byte(order), text)
}

// Unseal undoes Seal.
func (k Key) Unseal(sealed []byte, order string) (a Access, _ error) {
	text, err := hpke.Open(k.private, hpke.HKDFSHA256(), hpke.AES256GCM(), []byte(order), sealed)
	if err != nil {
		return a, fmt.Errorf("the credentials were not meant for this agent: %w", err)
	}
	return a, json.Unmarshal(text, &a)
}

func kem() hpke.KEM { return hpke.DHKEM(ecdh.X25519()) }

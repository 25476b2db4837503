package podspec

import (
	"net/netip"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// NFSSource returns an export as mount.nfs takes it: never an option, and never a list of servers.
func NFSSource(nfs *corev1.NFSVolumeSource) (string, error) {
	if errs := validateNFS(nfs, field.NewPath("nfs")); len(errs) > 0 {
		return "", errs.ToAggregate()
	}
	server := strings.Trim(nfs.Server, "[]")
	if strings.Contains(server, ":") {
		server = "[" + server + "]"
	}
	return server + ":" + nfs.Path, nil
}

func validateNFS(nfs *corev1.NFSVolumeSource, path *field.Path) (errs field.ErrorList) {
	switch at := path.Child("server"); {
	case nfs.Server == "":
		errs = append(errs, field.Required(at, ""))
	case !isHost(nfs.Server):
		errs = append(errs, Refuse(at, "it is neither a host name nor an IP address; give a port in a PersistentVolume's mountOptions"))
	}
	switch at := path.Child("path"); {
	case nfs.Path == "":
		errs = append(errs, field.Required(at, ""))
	case !strings.HasPrefix(nfs.Path, "/"):
		errs = append(errs, field.Invalid(at, nfs.Path, "must be an absolute path"))
	}
	return errs
}

func isHost(host string) bool {
	const letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"
	plain := func(name string) bool { return strings.Trim(name, letters) == "" }
	if address, err := netip.ParseAddr(strings.Trim(host, "[]")); err == nil {
		return plain(address.Zone())
	}
	return plain(host) && !strings.HasPrefix(host, "-")
}

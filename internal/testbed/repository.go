package testbed

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// offerRestic returns a PATH that begins with the restic that make unpacks, since the machine's own may be too old.
func offerRestic(tmp string) (string, error) {
	dir := filepath.Join(tmp, "path")
	err := errors.Join(os.Mkdir(dir, 0o755), os.Symlink(filepath.Join(Checkout(), "bin/tools/restic"), filepath.Join(dir, "restic")))
	return "PATH=" + dir + ":" + os.Getenv("PATH"), err
}

// serve runs a program that is told where to listen on loopback, until the test ends. It returns that address once it answers.
func serve(t testing.TB, command func(ctx context.Context, address string) *exec.Cmd) string {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	Check(t, err)
	address := listener.Addr().String()
	Check(t, listener.Close())
	Background(t, func(ctx context.Context) { _ = command(ctx, address).Run() }) // It is killed.
	Eventually(t, func() error {
		conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", address)
		if err == nil {
			err = conn.Close()
		}
		return err
	})
	return address
}

// ServeS3 runs an S3 server on loopback that keeps its data in a directory, and returns a BackupPolicy's repository there. It takes any keys.
func ServeS3(t testing.TB, directory string) string {
	t.Helper()
	server := Built(t, "tools/gofakes3")
	return "s3:http://" + serve(t, func(ctx context.Context, address string) *exec.Cmd {
		return exec.CommandContext(ctx, server, "-backend=bolt", "-bolt.db="+filepath.Join(directory, "s3.db"), "-initialbucket=backups", "-quiet", "-host="+address)
	}) + "/backups/site"
}

// ServeSFTP runs an sshd on loopback, and returns a BackupPolicy's repository in a directory, with the entries for its Secret.
func ServeSFTP(t testing.TB, directory string) (repository string, secret map[string][]byte) {
	t.Helper()
	dir, tree := t.TempDir(), Built(t, "tools/openssh")
	in := func(name string) string { return filepath.Join(dir, name) }
	read := func(path string) []byte {
		text, err := os.ReadFile(path)
		Check(t, err)
		return text
	}
	for _, key := range []string{"host", "user"} {
		Command(t, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", in(key))
	}
	// The two users and the directory exist only in the test bed's mount namespace.
	Check(t,
		os.WriteFile(in("passwd"), fmt.Appendf(read("/etc/passwd"), "sshd:*:65534:65534::/run/sshd:/bin/false\nkeeper:*:0:0::%s:/bin/sh\n", dir), 0o644),
		os.WriteFile(in("config"), fmt.Appendf(nil, "HostKey %s\nAuthorizedKeysFile %s\nAuthenticationMethods publickey\nAllowUsers keeper\nStrictModes no\nPidFile none\n"+
			"Subsystem sftp internal-sftp\n", in("host"), in("user.pub")), 0o644),
		os.MkdirAll("/run/sshd", 0o755), unix.Mount(in("passwd"), "/etc/passwd", "", unix.MS_BIND, ""))
	t.Cleanup(func() { Check(t, unix.Unmount("/etc/passwd", unix.MNT_DETACH)) })
	libraries, _ := filepath.Glob(filepath.Join(tree, "usr/lib/*-linux-*"))
	address := serve(t, func(ctx context.Context, address string) *exec.Cmd {
		sshd := exec.CommandContext(ctx, filepath.Join(tree, "usr/sbin/sshd"), "-D", "-f", in("config"), "-o", "ListenAddress="+address)
		sshd.Env = append(os.Environ(), "LD_LIBRARY_PATH="+strings.Join(libraries, ":"))
		return sshd
	})
	host, port, _ := strings.Cut(address, ":")
	return "sftp://keeper@" + address + directory, map[string][]byte{"ssh-privatekey": read(in("user")), "known_hosts": fmt.Appendf(nil, "[%s]:%s %s", host, port, read(in("host.pub")))}
}

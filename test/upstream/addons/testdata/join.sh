# Makes the test guest a node, as docs/guides/node.md says.
# Arguments: NAME_SERVER KUBECONFIG FLAGS
set -eu
grep -qw berth.testguest /proc/cmdline || { echo "this runs only in berth's test guest" >&2; exit 1; }

# CoreDNS does not start on a machine that has no resolver.
echo "nameserver $1" >/etc/resolv.conf

echo br_netfilter >/etc/modules-load.d/kubernetes.conf
echo 'net.ipv4.ip_forward = 1' >/etc/sysctl.d/kubernetes.conf
systemctl restart systemd-modules-load systemd-sysctl

install -D -m 600 "$2" /etc/berth/bootstrap.yaml
echo "BERTH_FLAGS=--kubeconfig /etc/berth/bootstrap.yaml $3" >/etc/default/berth
systemctl enable --now berth

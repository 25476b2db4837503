# Makes the test guest a node: starts containerd, with its root on the NVMe disk, and upstream kubelet.
# Arguments: CHECKOUT SERVICE_ADDRESS API_SERVER KUBECONFIG KUBELET_DIR
set -eu
grep -qw berth.testguest /proc/cmdline || { echo "this runs only in berth's test guest" >&2; exit 1; }
checkout=$1 service=$2 server=$3 kubeconfig=$4 kubelet_dir=$5
PATH=$checkout/bin/tools/containerd2:$PATH
mkdir -p /var/log /etc/cni/net.d /etc/containerd /var/lib/containerd

# What kube-proxy would do.
for chain in PREROUTING OUTPUT; do
	iptables -t nat -A $chain -d "$service" -p tcp -j DNAT --to-destination "$server"
done

cat >/etc/cni/net.d/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "isDefaultGateway": true, "ipMasq": true,
  "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}]}
END
cat >/etc/containerd/config.toml <<END
version = 3
[plugins.'io.containerd.cri.v1.images'.pinned_images]
sandbox = 'localhost/sandbox:1'
[plugins.'io.containerd.cri.v1.runtime'.cni]
bin_dirs = ['/usr/lib/cni']
[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc.options]
BinaryName = '/usr/bin/crun'
END
images=/dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_images
udevadm wait $images
mount $images /var/lib/containerd
setsid containerd >/var/log/containerd 2>&1 </dev/null &
until [ -S /run/containerd/containerd.sock ]; do
	kill -0 $!
	sleep 1
done

cat >/etc/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: 127.0.0.1
authentication: {anonymous: {enabled: false}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
makeIPTablesUtilChains: false
runtimeRequestTimeout: 10m
# Measuring directories is slow under emulation.
localStorageCapacityIsolation: false
evictionHard: {memory.available: 10Mi}
END
install "$checkout/bin/guest/kubelet" /usr/bin/kubelet
setsid kubelet --config=/etc/kubelet.yaml --kubeconfig="$kubeconfig" --root-dir="$kubelet_dir" --node-ip=10.0.2.15 -v=2 \
	>/var/log/kubelet 2>&1 </dev/null &

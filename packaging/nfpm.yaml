name: berth
arch: ${ARCH}
version: ${VERSION}
section: admin
maintainer: The berth authors
license: Apache-2.0
description: |
  a node's own volumes, disks and devices for Kubernetes pods
  berth is a CSI driver, a device plugin and a DRA driver over one ledger, with a
  light kubelet that runs the same manifests on one machine.
depends:
  # Docker's package conflicts with Debian's, and serves as well.
  - containerd (>= 1.6) | containerd.io (>= 1.6)
  - crun
  - catatonit
  - containernetworking-plugins
  - iptables
  - e2fsprogs
  - util-linux
recommends: [xfsprogs, cryptsetup-bin]
suggests: [btrfs-progs, lvm2, thin-provisioning-tools, smartmontools, nfs-common, restic, openssh-client]
contents:
  - src: bin/release/${ARCH}/deb/usr
    dst: /usr
    type: tree
    expand: true
scripts:
  postinstall: packaging/postinst
  preremove: packaging/prerm

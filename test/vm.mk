# The guest lane: tests that need a real server's services, device-mapper, hot-plug, cgroup v2 or a power cut.
# Their files carry the build tag vm.

# INSIDE are the packages whose tests run in the guest. Those of test/vm drive it from outside.
INSIDE ?= ./internal/host/blockdev
VM_TEST := go test -tags root,vm -count=1 -p 1 -timeout 2h $(TESTFLAGS)

.PHONY: test-vm test-vm-resources test-vm-pressure test-vm-inside test-vm-volumes test-vm-drives test-vm-outside test-vm-chart guest guest-packages

test-vm: test-vm-resources test-vm-pressure test-vm-inside test-vm-volumes test-vm-drives test-vm-addons test-vm-outside test-vm-chart

test-vm-inside: guest build bin/example.tar
	$(VM_TEST) -exec $(CURDIR)/bin/guest/run $(INSIDE)

# The rest of these packages' tests need no guest.
test-vm-volumes: guest
	$(VM_TEST) -exec $(CURDIR)/bin/guest/run -skip KeepsTheContract -run 'LVM|CSISanity|Udev|Encrypt|IOLimits|Ext4Grows|AMountedFilesystemGrows' ./internal/node/agent ./internal/storage ./internal/storage/backups
	$(VM_TEST) -exec $(CURDIR)/bin/guest/run -run NFS ./kubelet/internal/volume

# Every kind of pool, on each kind of drive.
BUSES ?= nvme-4k multipath virtio
test-vm-drives: guest
	set -e; for bus in $(BUSES); do \
		$(VM_TEST) -exec "$(CURDIR)/bin/guest/run -drives $$bus" -run 'PoolKeepsTheContract|CSISanity|AWholeDiskIsCopied' ./internal/storage ./internal/node/agent; \
	done

test-vm-pressure: guest build bin/example.tar
	$(VM_TEST) -exec $(CURDIR)/bin/guest/run -run GuestsMemory ./test/pressure

test-vm-resources: guest build bin/example.tar
	$(VM_TEST) -exec $(CURDIR)/bin/guest/run -run Guest ./test/resources

test-vm-outside: guest build bin/example.tar
	$(VM_TEST) ./test/vm

test-vm-chart: guest test-deps bin/guest/kubelet
	cd test/upstream && $(VM_TEST) -run UpstreamKubelet ./chart

ifneq ($(filter volumes,$(BENCH)),)
bench: guest
endif
ifneq ($(filter kubelet,$(BENCH)),)
bench: guest bin/guest/kubelet
endif

guest: bin/guest/installed.qcow2

guest-packages:
	@scripts/install-packages mmdebstrap=mmdebstrap depmod=kmod cpio=cpio unxz=xz-utils mkfs.ext4=e2fsprogs fio=fio

bin/guest/root.img: scripts/guest-tree $(shell find test/guest -type f) | guest-packages
	rm -f $(@D)/installed.qcow2
	scripts/guest-tree $(@D)

bin/guest/qemu/run: scripts/guest-qemu | guest-packages
	scripts/guest-qemu $(@D)

GUEST_SOURCE := $(wildcard internal/testbed/guest/*.go internal/testbed/guest/*/*.go)

bin/guest/initrd: bin/guest/root.img $(GUEST_SOURCE)
	GOARCH=amd64 go build -ldflags=-s -o $(@D)/initramfs/init ./internal/testbed/guest/init
	cd $(@D)/initramfs && find . | cpio --quiet -o -H newc > ../initrd.tmp
	mv $@.tmp $@

bin/guest/run: $(GUEST_SOURCE) $(wildcard internal/testbed/*.go)
	go build -o $@ ./internal/testbed/guest/run

# This changes only when the package's contents do, since installing them takes a boot.
bin/guest/package.sum: $(call release,amd64) scripts/install-tree $(shell find packaging -type f)
	@mkdir -p $(@D)
	sha256sum $^ >$@.tmp
	cmp -s $@.tmp $@ && rm $@.tmp || mv $@.tmp $@

bin/guest/installed.qcow2: bin/guest/root.img bin/guest/package.sum | bin/guest/initrd bin/guest/run bin/guest/qemu/run
	$(MAKE) dist-deb-amd64 DIST=$(@D)
	bin/guest/run -install $(@D)/berth_$(VERSION)_amd64.deb

# Upstream kubelet retunes the kernel that it starts on, so only the guest's copy is executable.
bin/guest/kubelet: | test/upstream/go.mod
	go -C test/upstream build -ldflags=-s -o $(CURDIR)/$@.tmp k8s.io/kubernetes/cmd/kubelet
	chmod a-x $@.tmp
	mv $@.tmp $@

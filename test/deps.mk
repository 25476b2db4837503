# What the tests and benchmarks run, besides berth: built from pinned modules and
# Debian's packages, and kept under bin/.

TOOLS := etcd kube-apiserver containerd2/containerd kube-controller-manager kube-scheduler kubectl csi-provisioner csi-resizer csi-snapshotter snapshot-controller helm nfpm promtool \
	generic-device-plugin spiffe-csi-driver csi-node-driver-registrar restic openssh gofakes3

test-deps: test-packages build image bin/berth-scheduler bin/example.tar bin/postgres.tar bin/fuse.tar $(addprefix bin/tools/,$(TOOLS))

# upstream builds a program of the module in test/upstream.
upstream = go -C test/upstream build -ldflags=-s -o $(CURDIR)/$@

bin/tools/etcd: | test/upstream/go.mod
	$(upstream) go.etcd.io/etcd/server/v3

bin/tools/kube-apiserver: | test/upstream/go.mod
	$(upstream) k8s.io/kubernetes/cmd/kube-apiserver

bin/tools/kube-controller-manager: | test/upstream/go.mod
	$(upstream) k8s.io/kubernetes/cmd/kube-controller-manager

bin/tools/kube-scheduler: | test/upstream/go.mod
	$(upstream) k8s.io/kubernetes/cmd/kube-scheduler

bin/tools/kubectl: | test/upstream/go.mod
	$(upstream) k8s.io/kubernetes/cmd/kubectl

bin/tools/csi-provisioner: | test/tools/go.mod
	go -C test/tools build -ldflags=-s -o $(CURDIR)/$@ github.com/kubernetes-csi/external-provisioner/v6/cmd/csi-provisioner

bin/tools/csi-resizer: | test/tools/go.mod
	go -C test/tools build -ldflags=-s -o $(CURDIR)/$@ github.com/kubernetes-csi/external-resizer/v2/cmd/csi-resizer

bin/tools/csi-snapshotter bin/tools/snapshot-controller: | test/tools/go.mod
	go -C test/tools build -ldflags=-s -o $(CURDIR)/$@ github.com/kubernetes-csi/external-snapshotter/v8/cmd/$(@F)

bin/tools/generic-device-plugin: | test/tools/go.mod
	go -C test/tools build -ldflags=-s -o $(CURDIR)/$@ github.com/squat/generic-device-plugin

bin/tools/spiffe-csi-driver: | test/spiffe/go.mod
	go -C test/spiffe build -ldflags=-s -o $(CURDIR)/$@ github.com/spiffe/spiffe-csi/cmd/spiffe-csi-driver

bin/tools/csi-node-driver-registrar: | test/tools/go.mod
	go -C test/tools build -ldflags=-s -o $(CURDIR)/$@ github.com/kubernetes-csi/node-driver-registrar/cmd/csi-node-driver-registrar

bin/tools/helm: | test/tools/go.mod
	go -C test/tools build -ldflags=-s -o $(CURDIR)/$@ helm.sh/helm/v4/cmd/helm

# Only unpacked: Debian 12 has it in the package of the server, which installing would start.
bin/tools/promtool:
	mkdir -p $@.tmp
	cd $@.tmp && (apt-get download promtool 2>/dev/null || apt-get download prometheus) && dpkg-deb -x *.deb .
	mv $@.tmp/usr/bin/promtool $@
	rm -r $@.tmp

# The image's. Debian 12 has one that is too old.
bin/tools/restic: bin/image-tree.tar
	mkdir -p $(@D)
	tar -xmf $< -C $(@D) --strip-components=3 ./usr/bin/restic

# Only unpacked too, with the library that ssh does not bring.
bin/tools/openssh: | test-packages
	mkdir -p $@.tmp
	cd $@.tmp && apt-get download openssh-server libwrap0 && for deb in *.deb; do dpkg-deb -x $$deb . && rm $$deb; done
	mv $@.tmp $@

bin/tools/containerd2/containerd: test/containerd2/go.mod
	go -C test/containerd2 build -ldflags=-s -tags no_btrfs,no_devmapper,no_zfs,no_tracing -o $(CURDIR)/$(@D)/ tool

$(CURDIR)/bin/tools/golangci-lint:
	GOBIN=$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0

bin/postgres.tar: scripts/postgres-tree | test-packages
	scripts/postgres-tree $@.tree
	go run ./examples/image -name localhost/berth-postgres:1 -rootfs $@.tree > $@
	rm $@.tree

bin/tools/gofakes3:
	GOBIN=$(CURDIR)/$(@D) go install -ldflags=-s github.com/johannesboyne/gofakes3/cmd/gofakes3@v1.2.0

bin/fuse-tree.tar: scripts/fuse-tree | image-packages
	@mkdir -p bin
	scripts/fuse-tree $@

bin/fuse.tar: bin/fuse-tree.tar bin/tools/gofakes3 $(wildcard test/fuse/tenant/*.go)
	go build -ldflags=-s -o bin/tools/fuse-tenant ./test/fuse/tenant
	cp $< $@.tree
	tar -rf $@.tree -C bin/tools --transform 's,^,./usr/bin/,' gofakes3 fuse-tenant
	go run ./examples/image -name localhost/berth-fuse:1 -rootfs $@.tree > $@
	rm $@.tree

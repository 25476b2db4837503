export CGO_ENABLED := 0

# ROOT holds the quickstart's state, and so its claim.
ROOT ?= /var/lib/berth
BENCH ?= node scale devices dra fuse snapshot move backup volumes kubelet scheduler burst
# The soak's faults, for each of its two systems, and their seed.
FAULTS ?= 500
SEED ?= 1

# The product's modules are vetted. The linter, which includes vet, reads the tests' too.
PRODUCT := . ./cmd/berth-scheduler
MODULES := $(PRODUCT) ./test/upstream

# FILE=PACKAGE, for scripts/install-packages.
RUN_NEEDS := containerd=containerd crun=crun catatonit=catatonit mkfs.ext4=e2fsprogs \
	$(or $(wildcard /opt/cni/bin/bridge /usr/libexec/cni/bridge),/usr/lib/cni/bridge)=containernetworking-plugins \
	iptables=iptables busybox=busybox-static bindfs=bindfs
TEST_NEEDS := pgrep=procps ip=iproute2 mmdebstrap=mmdebstrap mkfs.xfs=xfsprogs mkfs.btrfs=btrfs-progs \
	lvm=lvm2 mdadm=mdadm cryptsetup=cryptsetup-bin sfdisk=fdisk sgdisk=gdisk smartctl=smartmontools ssh=openssh-client
BENCH_NEEDS := rsync=rsync
RACE_NEEDS := gcc=gcc /usr/include/stdio.h=libc6-dev

# The race detector needs cgo, which the product does without. It would also sleep for a second at each exit.
RACE := CGO_ENABLED=1 GORACE=atexit_sleep_ms=0
# Every test under test/ is end to end. Elsewhere, a file that needs root or a built tool has the build tag root.
END_TO_END = $(shell go list ./test/...)
UNIT = $(filter-out $(END_TO_END),$(shell go list ./...))

.PHONY: build run unit test test-deps test-contention soak bench lint vet generate packages test-packages bench-packages race-packages
.DELETE_ON_ERROR:

build:
	go build -o bin/berth ./cmd/berth
	go build -ldflags=-s -o bin/berth-fusermount ./cmd/berth-fusermount

# Go decides whether these are up to date.
.PHONY: bin/berth-race bin/berth-scheduler
bin/berth-race: race-packages
	$(RACE) go build -race -o $@ ./cmd/berth

bin/berth-scheduler:
	go -C cmd/berth-scheduler build -ldflags=-s -o $(CURDIR)/$@

run: build bin/example.tar
	bin/berth run --root '$(ROOT)' --network none --image-archive bin/example.tar examples/quickstart.yaml

# -short makes a random test draw fewer samples. It leaves no test out.
unit: race-packages
	@$(RACE) go test -race -short -vet=off $(TESTFLAGS) $(UNIT)

# Each package runs once. test/node comes first since it takes longest.
TEST := test -tags root -vet=off -count=1 -timeout 30m
test: test-deps bin/berth-race
	@$(RACE) BERTH_BINARY=$(CURDIR)/bin/berth-race go $(TEST) -race ./test/node $(UNIT)
	@go $(TEST) $(filter-out %/test/node,$(END_TO_END))
	set -e; for module in $(filter-out .,$(MODULES)); do go -C $$module $(TEST) ./...; done

test-contention: test-deps
	go -C test/upstream test -count=1 -timeout 60m -v ./joined -run TestJoined/jobsRace -args -jobs=300 -disks=30

bench: test-deps bench-packages
	@go run ./test/bench/all $(patsubst backup,backup standby,$(BENCH))

soak: test-deps
	go -C test/upstream test -tags soak -count=1 -timeout 0 -v ./soak -args -faults=$(FAULTS) -seed=$(SEED) -move-every=3 -limit=2h

vet:
	set -e; for module in $(PRODUCT); do go -C $$module vet -tags root,vm,soak ./...; done

GOLANGCI_LINT ?= $(CURDIR)/bin/tools/golangci-lint
lint: $(GOLANGCI_LINT)
	set -e; for module in $(MODULES); do (cd $$module && $(GOLANGCI_LINT) run ./...); done

generate:
	go generate ./...

packages:
	@scripts/install-packages $(RUN_NEEDS)

test-packages:
	@scripts/install-packages $(RUN_NEEDS) $(TEST_NEEDS)

bench-packages:
	@scripts/install-packages $(BENCH_NEEDS)

race-packages:
	@scripts/install-packages $(RACE_NEEDS)

bin/example.tar: examples/image/main.go | packages
	@mkdir -p bin
	go run ./examples/image > $@

include image.mk dist.mk test/deps.mk test/release.mk test/vm.mk test/addons.mk test/conformance.mk

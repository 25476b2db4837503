# Installing from a clone, and the packages of a release.

# The chart's version is berth's.
VERSION ?= $(shell sed -n 's/^version: //p' charts/berth/Chart.yaml)
PREFIX ?= /usr/local
DIST ?= dist
ARCHES ?= amd64 arm64
NATIVE := $(shell go env GOHOSTARCH)

.PHONY: install uninstall dist dist-image dist-chart always

# release is what scripts/install-tree needs for an architecture.
release = bin/release/$(1)/berth bin/release/$(1)/berth-fusermount bin/release/$(1)/example.tar bin/release/berth.bash

install: packages $(call release,$(NATIVE))
	scripts/install-tree $(NATIVE) '$(DESTDIR)$(PREFIX)' '$(PREFIX)'
	@echo "Installed. To try it, as root:"
	@echo "  '$(PREFIX)/bin/berth' run --image-archive '$(PREFIX)/share/berth/example.tar' '$(PREFIX)/share/berth/examples/quickstart.yaml'"

uninstall:
	cd '$(DESTDIR)$(PREFIX)' && rm -rf bin/berth bin/berth-fusermount bin/kubectl-berth share/berth share/bash-completion/completions/berth lib/systemd/system/berth.service \
		lib/udev/rules.d/09-berth.rules

dist: $(addprefix dist-archive-,$(ARCHES)) $(addprefix dist-deb-,$(ARCHES)) dist-image dist-chart
	cd '$(DIST)' && sha256sum berth[-_]$(VERSION)[-_.]* >SHA256SUMS && cat SHA256SUMS

dist-archive-%: $(call release,%)
	rm -rf bin/release/$*/archive && mkdir -p '$(DIST)'
	scripts/install-tree $* bin/release/$*/archive/berth-$(VERSION)
	tar -C bin/release/$*/archive --sort=name --owner=0 --group=0 --numeric-owner -czf '$(DIST)/berth-$(VERSION)-linux-$*.tar.gz' berth-$(VERSION)

dist-deb-%: $(call release,%) bin/tools/nfpm
	rm -rf bin/release/$*/deb && mkdir -p '$(DIST)'
	scripts/install-tree $* bin/release/$*/deb/usr /usr
	install -D -m 644 LICENSE bin/release/$*/deb/usr/share/doc/berth/copyright
	ARCH=$* VERSION=$(VERSION) bin/tools/nfpm package --config packaging/nfpm.yaml --target '$(DIST)/berth_$(VERSION)_$*.deb'

dist-image: $(BUILT_PROGRAMS:bin/%=bin/release/$(NATIVE)/%) bin/image-tree.tar $(OTHER_PROGRAMS)
	mkdir -p '$(DIST)'
	go run ./cmd/berth-image build '$(DIST)/berth-$(VERSION)-image-$(NATIVE).tar' localhost/berth:$(VERSION) bin/image-tree.tar $(filter-out bin/image-tree.tar,$^)

dist-chart: bin/tools/helm
	bin/tools/helm package charts/berth --version $(VERSION) --app-version $(VERSION) --destination '$(DIST)'

.PRECIOUS: bin/release/%/berth bin/release/%/berth-fusermount bin/release/%/example.tar

# Go decides whether it is up to date.
bin/release/%/berth: always
	GOOS=linux GOARCH=$* go build -ldflags='-s -X berth.io/berth/internal/base/version.release=$(VERSION)' -o $@ ./cmd/berth

bin/release/%/berth-fusermount: always
	GOOS=linux GOARCH=$* go build -ldflags=-s -o $@ ./cmd/berth-fusermount

bin/release/berth.bash: bin/release/$(NATIVE)/berth
	$< completion bash >$@

bin/release/$(NATIVE)/example.tar: bin/example.tar
	install -D -m 644 $< $@

bin/release/%/example.tar: scripts/example-tree | packages image-packages
	mkdir -p $(@D)
	scripts/example-tree $* $@.tree
	go run ./examples/image -arch $* -rootfs $@.tree >$@.partial
	rm $@.tree && mv $@.partial $@

bin/tools/nfpm:
	GOBIN=$(CURDIR)/$(@D) go install github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.46.3

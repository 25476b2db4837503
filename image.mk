# The image that the chart runs, for this machine's architecture.

# IMAGE is the name to push to. The archive's own is fixed, and the tests and examples rely on it.
IMAGE ?=
SIDECARS := csi-provisioner csi-resizer csi-snapshotter snapshot-controller
BUILT_PROGRAMS := bin/berth bin/berth-fusermount
OTHER_PROGRAMS := bin/berth-scheduler $(addprefix bin/tools/,$(SIDECARS))

.PHONY: image push image-packages

image: build bin/image-tree.tar $(OTHER_PROGRAMS)
	go run ./cmd/berth-image build bin/image.tar localhost/berth:dev bin/image-tree.tar $(BUILT_PROGRAMS) $(OTHER_PROGRAMS)

push: image
	go run ./cmd/berth-image push bin/image.tar '$(IMAGE)'

image-packages:
	@scripts/install-packages mmdebstrap=mmdebstrap /usr/share/keyrings/debian-archive-keyring.gpg=debian-archive-keyring

bin/image-tree.tar: scripts/image-tree | image-packages
	@mkdir -p bin
	scripts/image-tree $@

# A cluster's usual add-ons, on a joined node in the guest. Only this target builds them.

ADDONS := bin/addons

.PHONY: test-vm-addons addons-packages

test-vm-addons: guest test-deps $(ADDONS)/kube-flannel.yml $(ADDONS)/layers/node-exporter.tar
	cd test/upstream && $(VM_TEST) ./addons

addons-packages: image-packages
	@scripts/install-packages setcap=libcap2-bin

# These write sysctls and firewall rules, so only the guest's copies are executable.
addon = go -C $(1) build -ldflags=-s -o $(CURDIR)/$@.tmp $(2) && chmod a-x $@.tmp && mv $@.tmp $@

$(ADDONS)/kube-proxy: | test/upstream/go.mod
	$(call addon,test/upstream,k8s.io/kubernetes/cmd/kube-proxy)

$(ADDONS)/coredns: test/addons/go.mod test/addons/coredns/main.go
	$(call addon,test/addons,./coredns)

# One of its backends is in C.
$(ADDONS)/flanneld: test/addons/go.mod | race-packages
	CGO_ENABLED=1 $(call addon,test/addons,-tags 'netgo osusergo' -ldflags='-s -extldflags=-static' github.com/flannel-io/flannel)

$(ADDONS)/install-conf: test/addons/go.mod
	$(call addon,test/addons,github.com/flannel-io/flannel/cmd/install_conf)

$(ADDONS)/flannel: test/addons/cni/go.mod
	$(call addon,test/addons/cni,github.com/containernetworking/plugins/plugins/meta/flannel)

$(ADDONS)/kube-flannel.yml: $(ADDONS)/flanneld
	install -m 644 "$$(go -C test/addons list -m -f '{{.Dir}}' github.com/flannel-io/flannel)/Documentation/kube-flannel.yml" $@

# The script writes the other layers before this one.
$(ADDONS)/layers/node-exporter.tar: scripts/addon-layers $(addprefix $(ADDONS)/,kube-proxy coredns flanneld install-conf flannel) | addons-packages
	scripts/addon-layers $(ADDONS) $(@D)

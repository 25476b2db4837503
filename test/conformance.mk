# Kubernetes' NodeConformance tests, against berth nodes. Their files carry the build
# tag conformance. FOCUS and SKIP are regular expressions over the tests' names.

CONFORMANCE := bin/conformance

.PHONY: conformance conformance-deps conformance-packages $(CONFORMANCE)/suite.test

conformance: conformance-deps
	go -C test/upstream test -tags conformance -count=1 -timeout 90m -v -run TestNodeConformance ./conformance

conformance-deps: test-packages build bin/example.tar $(CONFORMANCE)/suite.test $(CONFORMANCE)/layers/agnhost.tar \
	$(addprefix bin/tools/,etcd kube-apiserver kube-controller-manager kube-scheduler kubectl helm ginkgo)

conformance-packages: packages
	@scripts/install-packages curl=curl nc.openbsd=netcat-openbsd

bin/tools/ginkgo: | test/upstream/go.mod
	$(upstream) github.com/onsi/ginkgo/v2/ginkgo

# Go decides whether it is up to date.
$(CONFORMANCE)/suite.test:
	go -C test/upstream test -c -tags conformance -vet=off -ldflags=-s -o $(CURDIR)/$@ ./conformance/suite

$(CONFORMANCE)/agnhost $(CONFORMANCE)/nonewprivs: | test/upstream/go.mod
	$(upstream) k8s.io/kubernetes/test/images/$(@F)

# The script writes the other layers before this one.
$(CONFORMANCE)/layers/agnhost.tar: scripts/conformance-layers $(CONFORMANCE)/agnhost $(CONFORMANCE)/nonewprivs | conformance-packages
	scripts/conformance-layers $(CURDIR)/$(CONFORMANCE) $(@D)

# What keeps the manual and the promises of a release in step with the code, and the fuzzers.

FUZZ ?= .
FUZZTIME ?= 20s

.PHONY: reference baselines state-fixture fuzz bench-input

reference:
	go test ./test/manual -count=1 -run '^TestTheReferenceIsCurrent$$' -update

# For a release. Its diff may only add lines, loosen a demand, or change a name that CHANGELOG.md gives an upgrade step for.
baselines: build bin/example.tar reference
	go test ./test/compat -count=1 -run '(Is|Are)Kept$$' -update

state-fixture: build bin/example.tar
	go test ./test/compat -count=1 -run '^TestTheStateOfEveryReleaseIsRead$$' -write-state $(VERSION)

fuzz:
	scripts/fuzz '$(FUZZTIME)' '$(FUZZ)'

bench-input:
	go test -p 1 -run '^$$' -bench '^Benchmark(Input|ScanAndSelect)$$' -benchmem $(addprefix ./internal/,model/manifest standalone/sendpod driver/device/generic host/inventory host/lvm2)

# What keeps the manual and the promises of a release in step with the code, and the fuzzers.

FUZZ ?= .
FUZZTIME ?= 20s

.PHONY: reference baselines state-fixture fuzz bench-input

reference:
	go test ./test/manual -count=1 -run '^TestTheReferenceIsCurrent$$' -update

# After a release, the diff of this may only add lines or loosen a demand.
baselines: build bin/example.tar reference
	go test ./test/compat -count=1 -run '(Is|Are)Kept$$' -update

state-fixture: build bin/example.tar
	go test ./test/compat -count=1 -run '^TestTheStateOfEveryReleaseIsRead$$' -write-state $(VERSION)

fuzz:
	scripts/fuzz '$(FUZZTIME)' '$(FUZZ)'

bench-input:
	go test -p 1 -run '^$$' -bench '^Benchmark(Input|ScanAndSelect)$$' -benchmem $(addprefix ./internal/,manifest sendpod device/generic uevent inventory lvm)

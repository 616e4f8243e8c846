# Narrow a run with, for example: make test PKGS=./nsq SERVERS=nsq TESTFLAGS='-run Delay'
PKGS ?= ./...
SERVERS ?=
TESTFLAGS ?=
SOAKFLAGS ?= nsq rabbit rocket nats kafka
FUZZTIME ?= 10m

# tools/ has no packages of its own.
MODULES := . $(filter-out tools/,$(dir $(wildcard */go.mod)))
LINTER := .bin/golangci-lint

.PHONY: bench bench-report test test-slow test-packages lint soak fuzz

test:
	@scripts/requirements
	MQ_TEST_REQUIRE=1 scripts/brokers run $(SERVERS) -- $(MAKE) --no-print-directory test-packages

# The tests that wait out the brokers' stock timing.
test-slow:
	MQ_TEST_SLOW=1 $(MAKE) --no-print-directory test TESTFLAGS='-run ^TestSlow $(TESTFLAGS)'

# Most packages mostly wait. The adapters start servers of their own, so they take turns at the processor.
ADAPTERS := %/nsq %/rabbit %/rocket %/nats %/kafka
test-packages: packages = $(shell go list $(PKGS))
test-packages: run = $(if $2,go test -race -p $1 -count=1 -timeout 20m $(TESTFLAGS) $2)
test-packages:
	$(if $(packages),,$(error no package matches $(PKGS)))
	@$(call run,3,$(filter-out $(ADAPTERS),$(packages)))
	@$(call run,1,$(filter $(ADAPTERS),$(packages)))

# See docs/soak.md.
soak:
	go run ./internal/soak $(SOAKFLAGS)

# Every fuzz target in turn.
fuzz:
	set -e; git grep -o '^func Fuzz[A-Za-z]*' -- '*_test.go' | while IFS=' :' read -r file _ target; do \
		go test -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) ./$$(dirname $$file); done

lint: $(LINTER)
	set -e; for module in $(MODULES); do (cd $$module; go vet ./...; '$(CURDIR)/$(LINTER)' run ./...); done

# For example: make bench BENCHFLAGS='-rows ^nsq/ -headline'. See docs/performance.md.
bench:
	go build -o .bin/mq ./cmd/mq
	go build -C bench -o ../.bin/bench .
	.bin/bench $(value BENCHFLAGS)

bench-report:
	go build -C bench -o ../.bin/bench .
	.bin/bench -report docs/performance.md

$(LINTER): tools/go.mod tools/go.sum
	go build -C tools -o ../$@ github.com/golangci/golangci-lint/v2/cmd/golangci-lint
	touch $@

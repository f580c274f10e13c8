PREFIX ?= /usr/local
VERSION ?= $(shell bin/meshctl version --jq .Data.Version)
SIGNING_KEY ?= release-key
PROGRAMS := meshd meshctl meshd-guest meshd-shim

export CGO_ENABLED := 0
# The tags leave out unused parts of libraries, whose initialization every run of meshctl would wait for.
TAGS := urfave_cli_no_docs,grpcnotrace
export GOFLAGS := $(GOFLAGS) -trimpath -tags=$(TAGS)

SUDO := scripts/as-root
TOOLS := bin/tools
# With these and what they need built, a first `make test` would take half an hour on two cores.
SLOWEST := TheBrowser|TheRealAgents|ClaudeCodeUsesOurTools|TheReadmeWorks|TwentyFiveNodes|StaticEvenWithCgo|RandomTreesSurvive|ReplicasSend|AMoveThatIsKilled
IMAGE_SOURCES := $(wildcard runtime/images/debian/*)

.PHONY: up build image install dist bin/release test test-all test-inputs compiled-tests test-vm race fuzz soak bench lint generate demo clean bin/meshd-faulty bin/meshd-guest-cgo

## up: install what is missing, build, start a node and run a command in a first workspace
up: build
	@scripts/up

## build: write the programs to bin/
build:
	go build -ldflags='-s -w' -o bin/ $(addprefix ./cli/,$(PROGRAMS))

## image: write the default image to bin/base.tar
image: bin/base.tar

bin/base.tar: IMAGE_FLAGS :=
bin/slim.tar: IMAGE_FLAGS := --bare --with=python3 --with=sudo --with=procps
bin/full.tar: IMAGE_FLAGS := --with=sqlite3 --with=python3-matplotlib --with=tmux
bin/browser.tar: IMAGE_FLAGS := --bare --browser --with=sudo --with=curl
bin/bench.tar: IMAGE_FLAGS := --with=openssh-server --with=nginx-light
bin/base.tar bin/slim.tar bin/full.tar bin/browser.tar bin/bench.tar: $(IMAGE_SOURCES) | build
	@scripts/install-packages mmdebstrap debian-archive-keyring
	$(SUDO) bin/meshd build-image $(IMAGE_FLAGS) $@

## install: copy the programs to PREFIX/bin
install: build
	@as=; mkdir -p '$(DESTDIR)$(PREFIX)/bin' 2>/dev/null && test -w '$(DESTDIR)$(PREFIX)/bin' || as=$(SUDO); \
	set -x; $$as install -D -m 755 -t '$(DESTDIR)$(PREFIX)/bin' $(addprefix bin/,$(PROGRAMS))

## dist: write a release to dist/, signed with the SSH key in SIGNING_KEY; PLATFORMS narrows it
dist: build $(SIGNING_KEY)
	@scripts/install-packages openssh-client zip
	VERSION='$(VERSION)' SIGNING_KEY='$(SIGNING_KEY)' scripts/dist dist

bin/release: build bin/signing-key
	@VERSION=0.0.0-test SIGNING_KEY=bin/signing-key PLATFORMS=linux/$$(go env GOARCH) scripts/dist $@

bin/signing-key release-key:
	@scripts/install-packages openssh-client
	@mkdir -p $(@D)
	ssh-keygen -q -t ed25519 -N '' -C '' -f $@

## test: run the tests but for the slowest; TESTFLAGS goes to go test, and PACKAGES narrows it
test: test-inputs
	@scripts/test $(or $(PACKAGES),./...) -skip='$(SLOWEST)' $(TESTFLAGS)

## test-all: run those too
test-all: test-inputs bin/meshd-guest-cgo bin/browser.tar
	@scripts/test $(or $(PACKAGES),./...) -timeout=1h $(TESTFLAGS)

# The longest comes first, for make -j.
test-inputs: build bin/full.tar bin/slim.tar bin/release bin/meshd-faulty compiled-tests

compiled-tests: build
	@go list -test -export ./... >/dev/null

## test-vm: run the package as a service in a virtual machine, and cut its power
test-vm: bin/release bin/slim.tar bin/vm
	@scripts/install-packages qemu-system-x86
	@scripts/test ./cli/journeys -tags=$(TAGS),vm -v -timeout=1h -run=TestOnAServer

bin/vm: scripts/vm-image
	@scripts/install-packages mmdebstrap debian-archive-keyring e2fsprogs
	$(SUDO) scripts/vm-image $@

## soak: run the tests of faults, kills, leaks and replicas at full size; SEED repeats a run
soak: build bin/meshd-faulty bin/slim.tar
	@scripts/test ./cli/journeys -v -timeout=3h -run='$(or $(SOAK),UnderFaults|KilledAtRandom|NothingLeaks|ReplicasSend)' \
		-faults=$(or $(FAULTS),1000) -kills=10 -cycles=500 -replica-mib=2000 $(if $(SEED),-seed=$(SEED))

## race: run the tests with the race detector in the programs; TESTFLAGS narrows the journeys
race: test-inputs
	CGO_ENABLED=1 go build -race -o bin/ ./cli/meshd ./cli/meshctl ./cli/meshd-guest
	@CGO_ENABLED=1 scripts/test -race ./leases/... ./mcp/... ./mesh/... ./node/... ./runtime/... ./cli/internal/...
	@scripts/test ./cli/journeys -timeout=2h -skip='$(SLOWEST)|LongOutputIsPaged' $(TESTFLAGS)

## fuzz: run each fuzzer for FUZZTIME
fuzz:
	@git grep --untracked -o '^func Fuzz[A-Za-z]*' -- '*_test.go' | while IFS=: read -r file func; do \
		scripts/test "./$$(dirname "$$file")" -run='^$$' -fuzz="^$${func#func }$$" -fuzzminimizetime=20x -fuzztime=$(or $(FUZZTIME),1m) $(TESTFLAGS) </dev/null || exit; \
	done

## bench: time meshd beside Docker, SSH, rsync and etcd; BENCH=Wide, Scale or Delay runs the other benchmarks
bench: build bin/bench.tar bin/slim.tar bin/peers
	@scripts/test ./cli/journeys -run='^$$' -v -timeout=1h -bench='$(or $(BENCH),Peers)' -benchtime=1x $(TESTFLAGS)

bin/peers:
	scripts/bench-peers $@

bin/meshd-faulty:
	go build -ldflags='-s -w' -overlay=cli/journeys/testdata/faulty/overlay.json -o $@ ./cli/meshd

bin/meshd-guest-cgo:
	@scripts/install-packages gcc libc6-dev
	CGO_ENABLED=1 go build -o $@ ./cli/meshd-guest

## lint: run the linters
lint: $(TOOLS)/golangci-lint
	@scripts/install-packages shellcheck
	$(TOOLS)/golangci-lint run --build-tags=$(TAGS),vm ./...
	go vet -tags=$(TAGS),vm ./...
	shellcheck .ci/run $(shell grep -rlE '^\#!/.*sh$$' scripts runtime cli/internal) cli/internal/app/completion/bash

## generate: write the Go code of the protobuf API, and the reference pages
generate: $(TOOLS)/buf $(TOOLS)/protoc-gen-go $(TOOLS)/protoc-gen-go-grpc
	cd mesh/api && export PATH="$(CURDIR)/$(TOOLS):$$PATH" && buf format -w && buf generate
	go test ./cli/internal/ctl -run=Reference -update

$(TOOLS)/%: scripts/tools/go.mod
	cd scripts/tools && go build -o ../../$@ $$(go list tool | grep '/$*$$')

## demo: three nodes on this machine, a routed call and a lease handed over
demo: build bin/slim.tar
	@scripts/install-packages runc btrfs-progs iproute2
	@$(SUDO) unshare --net scripts/demo

clean:
	rm -rf bin dist

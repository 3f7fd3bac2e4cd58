export GPUHOTPLUG_CACHE := $(shell bash -c '. test/node/lib/common.sh && echo "$$cache"')
export GOARCH := $(shell go env GOARCH)
export VERSION ?= $(shell packaging/version)
# Every date in the packages is the commit's, so that they can be reproduced.
export SOURCE_DATE_EPOCH ?= $(shell git log -1 --format=%ct 2>/dev/null || date +%s)
# go-nvml calls functions that its own header marks as deprecated.
export CGO_CFLAGS ?= -O2 -g -Wno-deprecated-declarations

NFPM_VERSION := v2.48.0
LINT_VERSION := v2.12.2
# That of RHEL 8.
RELEASE_GLIBC := 2.28
NFPM := $(GPUHOTPLUG_CACHE)/tools/nfpm-$(NFPM_VERSION)/nfpm
LINT := $(GPUHOTPLUG_CACHE)/tools/golangci-lint-$(LINT_VERSION)/golangci-lint
HELM := $(shell bash -c '. test/node/lib/common.sh && part_dir helm')/bin/helm
IMAGE_TOOL := bin/tools/image
CHART := packaging/helm/gpuhotplug
LDFLAGS := -s -w -X github.com/gpuhotplug/gpuhotplug/internal/version.linked=$(VERSION)

BIN := bin
# `make image` and `make push` build for these architectures. The programs for another than GOARCH go to bin/ARCH.
IMAGE_ARCHS ?= amd64 arm64
OTHER_ARCHS := $(filter-out $(GOARCH),$(IMAGE_ARCHS))
IMAGE_DIRS := $(if $(filter $(GOARCH),$(IMAGE_ARCHS)),bin) $(addprefix bin/,$(OTHER_ARCHS))

# The glibc that the daemon is linked against: the compiler's own, or a version for older nodes, whose build also has no
# trace of where it was made. -trimpath is kept out of the default build, which would share no compiled package with `go test`.
# Without -B and -isystem, gcc and its cross compilers take their own libc all the same.
BUILD_GLIBC ?= host
ifneq ($(BUILD_GLIBC),host)
SYSROOT := $(GPUHOTPLUG_CACHE)/tools/glibc-$(BUILD_GLIBC)-$(GOARCH)/sysroot
build: override export CC := $(or $(CROSS_CC),gcc) --sysroot=$(SYSROOT) -B$(SYSROOT)/usr/lib64 -isystem $(SYSROOT)/usr/include
build: export GOFLAGS += -trimpath
LDFLAGS += -buildid=
else ifdef CROSS_CC
build: override export CC := $(CROSS_CC)
build: export GOFLAGS += -trimpath
endif

# How long `make chaos` runs, and `make fuzz` for each target.
CHAOS_TIME ?= 2m
FUZZ_TIME ?= 30s

.NOTPARALLEL:
.PHONY: build plugin krew packages release image native-image image-programs image-tool push docs demo demo-shell
.PHONY: test test-long test-nvidia test-kernels test-gpu build-test-gpu bench bench-fleet chaos fuzz lint node helm clean

# Nearly all of the daemon's executable is resident. gRPC's tracing brings in text/template, which keeps the linker from
# dropping any method: 5 MB. net/http's own HTTP/2 is a second copy, since client-go and gRPC bring theirs.
# From Go 1.27 they do so only with http2legacy.
build: $(SYSROOT) $(if $(filter bin,$(BIN)),plugin)
	CGO_ENABLED=1 go build -tags grpcnotrace,nethttpomithttp2,http2legacy -ldflags '$(LDFLAGS) -funcalign=16' -o $(BIN)/ ./cmd/gpuhotplugd
	CGO_ENABLED=0 go build -ldflags '$(LDFLAGS)' -o $(BIN)/ ./cmd/gpuhotplugctl ./cmd/gpuhotplug-launcher ./cmd/gpu
	internal/ondemand/libcuda/build $(BIN)/libcuda.so.1
	$(if $(SYSROOT),packaging/check-glibc $(SYSROOT) $(BIN)/gpuhotplugd)

# The kubectl plugin runs on users' machines, so the packages and the image leave it out. kubectl runs the link to complete a command line.
plugin:
	CGO_ENABLED=0 go build -ldflags '$(LDFLAGS)' -o bin/ ./cmd/kubectl-gpu
	ln -sf kubectl-gpu bin/kubectl_complete-gpu

# Every platform compiles client-go anew, so `make test` leaves this out.
krew: export KREW_PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64 windows/amd64 windows/arm64
krew:
	@packaging/krew '$(KREW_URL)' '$(LDFLAGS)'

# Builds for another architecture, as in cross-arm64.
cross-%:
	@compiler=$$(packaging/cross-compiler $*) && $(MAKE) build GOARCH=$* BIN=bin/$* CROSS_CC=$$compiler

packages: build $(NFPM)
	packaging/pack $(NFPM)

# The same packages for older nodes.
release:
	@$(MAKE) packages BUILD_GLIBC=$(RELEASE_GLIBC)

image: image-programs image-tool
	$(IMAGE_TOOL) build dist/gpuhotplug-image.tar $(IMAGE_DIRS)

# The tests run one architecture, so they do not wait for the other to compile.
native-image: build image-tool
	$(IMAGE_TOOL) build dist/gpuhotplug-image.tar bin

image-programs: $(if $(filter bin,$(IMAGE_DIRS)),build) $(addprefix cross-,$(OTHER_ARCHS))

image-tool:
	@CGO_ENABLED=0 GOARCH= go -C packaging/image build -buildvcs=false -o ../../$(IMAGE_TOOL)

# The daemon runs on the node's glibc, and a cluster's nodes may be older than this machine.
push: image-tool
	@$(IMAGE_TOOL) check
	@$(MAKE) helm image-programs BUILD_GLIBC=$(if $(filter file,$(origin BUILD_GLIBC)),$(RELEASE_GLIBC),$(BUILD_GLIBC))
	@$(IMAGE_TOOL) push $(HELM) $(CHART) $(IMAGE_DIRS)

docs:
	CGO_ENABLED=0 go run ./packaging/reference markdown docs/cli.md

demo: node packages
	@test/demo/demo dist/gpuhotplug_*.deb

demo-shell: node packages
	@test/demo/demo --shell dist/gpuhotplug_*.deb

test: packages native-image build-test-gpu
	@test/packages
	@test/run

# The end-to-end tests that would take `make test` over half an hour.
test-long: packages native-image build-test-gpu
	@test/run long

# These two download gigabytes or take long, so `make test` leaves them out.
test-nvidia: node packages
	@test/nvidia/run

test-kernels: node packages
	@test/kernels/run

# For a machine with a real GPU. The directory can be copied to one that has neither Go nor a network.
build-test-gpu:
	CGO_ENABLED=1 go test -c -tags gpu -o bin/test-gpu/check ./test/gpu
	gcc -Os -Wall -o bin/test-gpu/cuda-app test/images/cuda-app.c
	gcc -Os -Wall -o bin/test-gpu/driver-calls test/gpu/testdata/driver-calls.c -ldl
	gcc -Os -Wall -pthread -o bin/test-gpu/cuda-steps internal/ondemand/libcuda/testdata/program.c -ldl
	internal/ondemand/libcuda/build bin/test-gpu/on-demand-libcuda
	CGO_ENABLED=0 go build -ldflags '$(LDFLAGS)' -o bin/test-gpu/ ./cmd/gpu

test-gpu: build-test-gpu
	rm -f bin/test-gpu/gpu-record.txt
	bin/test-gpu/check -test.v -record bin/test-gpu/gpu-record.txt

bench: node helm packages native-image
	@test/run bench

bench-fleet:
	@test/node/install --fleet
	go test -tags bench -count=1 -timeout 0 -v ./test/fleet

chaos: node helm packages native-image
	@test/run chaos $(CHAOS_TIME)

fuzz:
	@test/run fuzz $(FUZZ_TIME)

lint: $(LINT) helm
	$(LINT) run
	cd packaging/image && $(LINT) run
	$(HELM) lint --strict --namespace gpuhotplug-system $(CHART)
	@test/shellcheck

# The check comes first, so that a machine that cannot host the node downloads nothing.
node:
	@test/node/node check
	@test/node/install

helm:
	@test/node/install --helm

clean:
	rm -rf bin dist

$(NFPM):
	CGO_ENABLED=0 GOBIN=$(@D) go install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)

$(GPUHOTPLUG_CACHE)/tools/glibc-%/sysroot:
	@command -v micromamba >/dev/null || { echo "glibc $(BUILD_GLIBC) comes from conda-forge: put micromamba on the PATH," \
		"or use this machine's glibc with 'make packages' or 'make push BUILD_GLIBC=host'" >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(@D) --override-channels --channel conda-forge \
		sysroot_linux-$(subst amd64,64,$(subst arm64,aarch64,$(GOARCH)))=$(BUILD_GLIBC)
	ln -rs $(@D)/*-conda-linux-gnu/sysroot $@

$(LINT):
	CGO_ENABLED=0 GOBIN=$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)

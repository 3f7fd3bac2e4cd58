export GPUHOTPLUG_CACHE := $(shell bash -c '. test/node/lib/common.sh && echo "$$cache"')
export GOARCH := $(shell go env GOARCH)
# A tag such as v1.2.3 gives 1.2.3. Without one, the number of commits keeps later packages newer.
export VERSION ?= $(shell git describe --tags --match 'v[0-9]*' 2>/dev/null | sed 's/^v//; s/-/+/; s/-/./' | grep . \
	|| echo 0.0.0+$$(git rev-list --count HEAD 2>/dev/null || echo 0))
# go-nvml calls functions that its own header marks as deprecated.
export CGO_CFLAGS ?= -O2 -g -Wno-deprecated-declarations

NFPM_VERSION := v2.48.0
LINT_VERSION := v2.12.2
NFPM := $(GPUHOTPLUG_CACHE)/tools/nfpm-$(NFPM_VERSION)/nfpm
LINT := $(GPUHOTPLUG_CACHE)/tools/golangci-lint-$(LINT_VERSION)/golangci-lint
LDFLAGS := -s -w -X github.com/gpuhotplug/gpuhotplug/internal/version.version=$(VERSION)

# How long `make chaos` runs, and `make fuzz` for each target.
CHAOS_TIME ?= 2m
FUZZ_TIME ?= 30s

.NOTPARALLEL:
.PHONY: build packages demo demo-shell test chaos fuzz lint node clean

build:
	CGO_ENABLED=1 go build -ldflags '$(LDFLAGS)' -o bin/ ./cmd/gpuhotplugd
	CGO_ENABLED=0 go build -ldflags '$(LDFLAGS)' -o bin/ ./cmd/gpuhotplugctl

packages: build $(NFPM)
	rm -rf dist && mkdir dist
	$(NFPM) package --packager deb --target dist/
	$(NFPM) package --packager rpm --target dist/

demo: node packages
	@test/demo/demo dist/gpuhotplug_*.deb

demo-shell: node packages
	@test/demo/demo --shell dist/gpuhotplug_*.deb

test: packages
	@test/run

chaos: node packages
	@test/run chaos $(CHAOS_TIME)

fuzz:
	@test/run fuzz $(FUZZ_TIME)

lint: $(LINT)
	$(LINT) run
	@test/shellcheck

# The check comes first, so that a machine that cannot host the node downloads nothing.
node:
	@test/node/node check
	@test/node/install

clean:
	rm -rf bin dist

$(NFPM):
	CGO_ENABLED=0 GOBIN=$(@D) go install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)

$(LINT):
	CGO_ENABLED=0 GOBIN=$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)

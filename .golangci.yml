version: "2"
run:
  build-tags: [bench, gpu, nvidia, vm]
linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable: [bodyclose, depguard, errorlint, misspell, nilerr, nolintlint, unconvert]
  settings:
    # Imports point one way: see docs/architecture.md. A file must pass every rule that names it.
    depguard:
      rules:
        everywhere:
          deny:
            - {pkg: k8s.io/client-go/kubernetes, desc: the clientset doubles the binary; use internal/kube}
        product:
          files: ["!$test", "!**/test/testnode/*.go"]
          deny:
            - {pkg: github.com/gpuhotplug/gpuhotplug/internal/testenv, desc: it is for tests}
            - {pkg: github.com/gpuhotplug/gpuhotplug/test/, desc: it is for tests}
        cli-runtime:
          files: ["**/*.go", "!**/internal/kubectlgpu/*.go"]
          deny: [{pkg: k8s.io/cli-runtime, desc: it is large; only the kubectl plugin may link it}]
        nvml:
          files: ["!$test", "!**/internal/nvidia/gpu/helper/*.go"]
          deny: [{pkg: github.com/NVIDIA/go-nvml, desc: only the helper process may load NVML; use internal/nvidia/gpu}]
        api:
          files: ["**/api/*.go", "!$test"]
          allow: [$gostd]
        shared:
          files: ["**/internal/{advice,async,linux,linux/loader,nvidia/device,target,version}/*.go", "!$test"]
          deny: [{pkg: github.com/gpuhotplug/gpuhotplug/internal/, desc: a shared package imports only api}]
        daemon:
          files: ["**/internal/**/*.go", "!$test"]
          deny: [{pkg: github.com/gpuhotplug/gpuhotplug/internal/daemon, desc: only cmd/gpuhotplugd imports it}]
        entry-points:
          files: ["**/internal/**/*.go", "!**/internal/daemon/*.go", "!$test"]
          deny:
            - {pkg: github.com/gpuhotplug/gpuhotplug/internal/hotplug, desc: only daemon imports it}
            - {pkg: github.com/gpuhotplug/gpuhotplug/internal/selfservice$, desc: only daemon imports it}
            - {pkg: github.com/gpuhotplug/gpuhotplug/internal/server, desc: only daemon imports it}
        core-order:
          files: ["**/internal/**/*.go", "!**/internal/{daemon,hotplug}/*.go", "!$test"]
          deny:
            - {pkg: github.com/gpuhotplug/gpuhotplug/internal/allocate, desc: only hotplug and daemon import it}
            - {pkg: github.com/gpuhotplug/gpuhotplug/internal/reconcile, desc: only hotplug and daemon import it}
        core:
          files: ["**/internal/{allocate,expiry,hotplug,reconcile}/*.go", "!$test"]
          deny:
            - {pkg: os, desc: the core does I/O through its interfaces}
            - {pkg: net, desc: the core does I/O through its interfaces}
            - {pkg: golang.org/x/sys, desc: the core does I/O through its interfaces}
            - {pkg: google.golang.org/grpc, desc: the core does I/O through its interfaces}
            - {pkg: github.com/gpuhotplug/gpuhotplug/internal/kube, desc: the core does I/O through its interfaces}
        allocate:
          files: ["**/internal/allocate/*.go", "!$test"]
          deny:
            - {pkg: github.com/gpuhotplug/gpuhotplug/internal/container, desc: allocate touches no container}
        cli:
          list-mode: lax
          files: ["**/internal/cli/*.go", "!$test"]
          deny: [{pkg: github.com/gpuhotplug/gpuhotplug/internal/, desc: gpuhotplugctl asks the daemon}]
          allow:
            - github.com/gpuhotplug/gpuhotplug/internal/advice$
            - github.com/gpuhotplug/gpuhotplug/internal/cli/console$
            - github.com/gpuhotplug/gpuhotplug/internal/cli/render$
            - github.com/gpuhotplug/gpuhotplug/internal/discover$
            - github.com/gpuhotplug/gpuhotplug/internal/observe/journal$
            - github.com/gpuhotplug/gpuhotplug/internal/setup$
            - github.com/gpuhotplug/gpuhotplug/internal/version$
    misspell:
      ignore-rules: [levle] # a test's mistyped key
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0

version: "2"
run:
  build-tags: [gpu]
linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable: [bodyclose, depguard, errorlint, misspell, nilerr, nolintlint, unconvert]
  settings:
    depguard:
      rules:
        everywhere:
          deny:
            - {pkg: k8s.io/client-go/kubernetes, desc: the clientset doubles the binary; use internal/kube}
        api:
          files: ["**/api/*.go", "!$test"]
          allow: [$gostd, github.com/sourcegraph/jsonrpc2]
        leaves:
          files: ["**/internal/**", "!$test"]
          deny:
            - {pkg: github.com/gpuhotplug/gpuhotplug/internal/hotplug, desc: imports point from cmd to hotplug to the leaves}
            - {pkg: github.com/gpuhotplug/gpuhotplug/internal/server, desc: imports point from cmd to hotplug to the leaves}
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0

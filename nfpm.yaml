# `make packages` builds bin/, and packaging/pack fills STAGE and sets GLIBC.
name: gpuhotplug
version: ${VERSION}
arch: ${GOARCH}
platform: linux
section: admin
priority: optional
maintainer: ${MAINTAINER}
homepage: https://github.com/gpuhotplug/gpuhotplug
license: Apache-2.0
description: |-
  Attach GPUs to running Kubernetes containers, and detach them
  A node daemon and its command. They give a running container GPUs and take
  them back without restarting it, while the scheduler's accounting stays right.

contents:
  - src: bin/gpuhotplugd
    dst: /usr/bin/gpuhotplugd
    file_info: {mode: 0755}
  - src: bin/gpuhotplugctl
    dst: /usr/bin/gpuhotplugctl
    file_info: {mode: 0755}
  # The daemon gives these two to containers with on-demand GPUs. The node's loader must not find the library.
  - dst: /usr/lib/gpuhotplug
    type: dir
    file_info: {mode: 0755}
  - src: bin/gpu
    dst: /usr/lib/gpuhotplug/gpu
    file_info: {mode: 0755}
  - src: bin/libcuda.so.1
    dst: /usr/lib/gpuhotplug/libcuda.so.1
    file_info: {mode: 0644}
  - src: systemd/gpuhotplugd.service
    dst: /usr/lib/systemd/system/gpuhotplugd.service
    file_info: {mode: 0644}
  - dst: /etc/gpuhotplug
    type: dir
    file_info: {mode: 0755}
  - src: packaging/config.toml
    dst: /etc/gpuhotplug/config.toml
    type: config|noreplace
    file_info: {mode: 0644}
  - dst: /usr/share/gpuhotplug
    type: dir
    file_info: {mode: 0755}
  - src: packaging/helm/gpuhotplug/files/rules.yaml
    dst: /usr/share/gpuhotplug/prometheus-rules.yaml
    file_info: {mode: 0644}
  - {src: packaging/helm/gpuhotplug/files/dashboard.json, dst: /usr/share/gpuhotplug/grafana-dashboard.json, file_info: {mode: 0644}}
  - src: ${STAGE}/*.1.gz
    dst: /usr/share/man/man1/
    expand: true
    file_info: {mode: 0644}
  - src: ${STAGE}/*.8.gz
    dst: /usr/share/man/man8/
    expand: true
    file_info: {mode: 0644}
  - src: ${STAGE}/completion.bash
    dst: /usr/share/bash-completion/completions/gpuhotplugctl
    expand: true
    file_info: {mode: 0644}
  - src: ${STAGE}/completion.fish
    dst: /usr/share/fish/vendor_completions.d/gpuhotplugctl.fish
    expand: true
    file_info: {mode: 0644}

  - src: ${STAGE}/completion.zsh
    dst: /usr/share/zsh/vendor-completions/_gpuhotplugctl
    packager: deb
    expand: true
    file_info: {mode: 0644}
  - src: ${STAGE}/changelog.gz
    dst: /usr/share/doc/gpuhotplug/changelog.gz
    packager: deb
    expand: true
    file_info: {mode: 0644}
  - src: packaging/copyright
    dst: /usr/share/doc/gpuhotplug/copyright
    packager: deb
    file_info: {mode: 0644}
  - src: packaging/lintian-overrides
    dst: /usr/share/lintian/overrides/gpuhotplug
    packager: deb
    file_info: {mode: 0644}

  - src: ${STAGE}/completion.zsh
    dst: /usr/share/zsh/site-functions/_gpuhotplugctl
    packager: rpm
    expand: true
    file_info: {mode: 0644}
  - src: LICENSE
    dst: /usr/share/licenses/gpuhotplug/LICENSE
    type: license
    packager: rpm
    file_info: {mode: 0644}

scripts:
  postinstall: packaging/postinstall.sh
  preremove: packaging/preremove.sh
  postremove: packaging/postremove.sh

rpm:
  buildhost: gpuhotplug

overrides:
  deb:
    depends:
      - libc6 (>= ${GLIBC})
  rpm:
    depends:
      - glibc >= ${GLIBC}

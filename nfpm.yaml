# `make packages` builds bin/ and sets VERSION and GOARCH.
name: gpuhotplug
version: ${VERSION}
arch: ${GOARCH}
platform: linux
section: admin
priority: optional
maintainer: The gpuhotplug authors
homepage: https://github.com/gpuhotplug/gpuhotplug
license: Apache-2.0
description: |-
  Attach GPUs to running Kubernetes containers, and detach them
  A node daemon and its command. They give a running container GPUs and take
  them back without restarting it, while the scheduler's books stay right.

contents:
  - src: bin/gpuhotplugd
    dst: /usr/bin/gpuhotplugd
    file_info: {mode: 0755}
  - src: bin/gpuhotplugctl
    dst: /usr/bin/gpuhotplugctl
    file_info: {mode: 0755}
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
  - src: LICENSE
    dst: /usr/share/doc/gpuhotplug/copyright
    packager: deb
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

overrides:
  deb:
    depends:
      - libc6 (>= 2.34)
  rpm:
    depends:
      - glibc >= 2.34

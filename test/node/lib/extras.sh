# shellcheck shell=bash disable=SC2154
# Installs the parts that only the other flavours and single tests need. The demo does not need them.

# `go install` refuses this module because of its replace lines, so it is built in a copy of itself.
install_old_containerd() {
  local source
  source=$(go mod download -json "github.com/containerd/containerd@v$OLD_CONTAINERD_VERSION" | jq -er .Dir)
  cp -r --no-preserve=mode "$source" source
  rm -rf source/vendor
  CGO_ENABLED=0 quiet_go -C source build -mod=mod -ldflags '-s -w' -tags no_aufs,no_btrfs,no_devmapper,no_zfs \
    -o "$PWD/bin/" ./cmd/{containerd,containerd-shim-runc-v2,ctr}
  rm -rf source
}

# The hooks of NVIDIA's container toolkit, which the runtime runs for a container that gets its GPU through CDI.
install_toolkit() {
  CGO_ENABLED=1 CGO_CFLAGS=-w go_install "github.com/NVIDIA/nvidia-container-toolkit/cmd/nvidia-cdi-hook@v$TOOLKIT_VERSION"
}

install_dra_driver() {
  CGO_ENABLED=1 CGO_CFLAGS=-w go_install "sigs.k8s.io/dra-driver-nvidia-gpu/cmd/gpu-kubelet-plugin@v$DRA_DRIVER_VERSION"
}

install_old_kubernetes() { kubernetes_from_conda "$OLD_KUBERNETES_VERSION"; }

# These are only unpacked, because installing them would replace the machine's own Docker.
install_docker() { unpack_debs docker.io containerd tini; }

# This is only unpacked, because installing it would start a server on the machine.
install_prometheus() {
  unpack_debs prometheus
  [[ -e usr/bin/promtool ]] || unpack_debs promtool # It is a package of its own after Debian 12.
}

# conda-forge's crun is built without systemd and eBPF.
install_crun() {
  unpack_debs crun libyajl2
  # crun 1.8 stops when it cannot raise its memlock limit, which eBPF has not needed since Linux 5.11.
  gcc -shared -fPIC -xc -o no-setrlimit.so - <<<'int setrlimit() { return 0; } int setrlimit64() { return 0; }'
}

# An image of the distribution's own packages, with its loader, ldconfig and dpkg.
install_debian() {
  local packages
  update_package_lists
  mapfile -t packages < <(apt-cache depends --recurse --important libc-bin dpkg dash coreutils diffutils |
    grep -x '[a-z0-9][a-z0-9.+-]*' | sort -u)
  apt-get -qq -o APT::Sandbox::User=root download "${packages[@]}"
  "$checkout/test/images/build-debian" . ./*.deb
  rm ./*.deb
}

# shellcheck shell=bash
# Where the checkout and the cache are, and how the scripts talk to the user.

checkout=$(readlink -f "$(dirname "${BASH_SOURCE[0]}")/../../..")
# shellcheck source=SCRIPTDIR/../versions.sh
. "$checkout/test/node/versions.sh"

say() { printf '%s\n' "$*" >&2; }

die() {
  say "${0##*/}: $*"
  exit 1
}

# sudo changes HOME, but the cache stays that of the user who called it.
user_home() {
  if ((EUID == 0)) && [[ -n ${SUDO_USER:-} ]]; then
    getent passwd "$SUDO_USER" | cut -d: -f6
  else
    echo "$HOME"
  fi
}

cache=$(readlink -m "${GPUHOTPLUG_CACHE:-$(user_home)/.cache/gpuhotplug}")

# digest PATH...: a short hash of the files at these paths of the checkout.
digest() {
  (cd "$checkout" && find "$@" -type f -print0 | LC_ALL=C sort -z | xargs -0 sha256sum) | sha256sum | cut -c-12
}

# part_dir PART: where a part is installed. The name includes its version, so that
# checkouts can share a cache and an install never changes a running node.
part_dir() {
  local version
  case $1 in
  kubernetes) version=$KUBERNETES_VERSION ;;
  etcd) version=$ETCD_VERSION ;;
  containerd) version=$CONTAINERD_VERSION ;;
  runc) version=$RUNC_VERSION ;;
  device-plugin) version=$DEVICE_PLUGIN_VERSION ;;
  dra-driver) version=$DRA_DRIVER_VERSION ;;
  helm) version=$HELM_VERSION ;;
  kwok) version=$KWOK_VERSION ;;
  toolkit) version=$TOOLKIT_VERSION ;;
  nvidia-driver) version=$NVIDIA_DRIVER_SUITE ;;
  cuda-compat) version=$CUDA_COMPAT_VERSION ;;
  pytorch) version=$PYTORCH_VERSION ;;
  old-kubernetes) version=$OLD_KUBERNETES_VERSION ;;
  old-containerd) version=$OLD_CONTAINERD_VERSION ;;
  debs | docker | crun | prometheus | registry) version=$(dpkg --print-architecture) ;;
  standin) version=$GO_NVML_VERSION-$(digest test/standin) ;;
  images | debian) version=$(digest test/images) ;;
  esac
  echo "$cache/$1-$version"
}

# shellcheck disable=SC2034
parts=(kubernetes etcd containerd runc device-plugin debs standin images)

# flavour_parts: prints the further parts that NODE_RUNTIME, NODE_OCI and NODE_ALLOCATOR need.
flavour_parts() {
  [[ $NODE_RUNTIME != containerd-1.6 ]] || echo old-containerd
  [[ $NODE_RUNTIME != dockershim ]] || echo old-kubernetes docker
  [[ $NODE_OCI != crun ]] || echo crun
  [[ $NODE_ALLOCATOR != dra ]] || echo toolkit dra-driver
}

installed() { [[ -e $(part_dir "$1")/.complete ]]; }

# wait_until SECONDS CMD...: retries the command until it succeeds; fails when the time is up.
wait_until() {
  local deadline=$((SECONDS + $1))
  until "${@:2}"; do
    ((SECONDS < deadline)) || return 1
    sleep "${wait_interval:-0.05}"
  done
}

# shellcheck shell=bash disable=SC2154
# Checks what the node needs, using only tools that a minimal Debian has.

check_sudo() {
  ((EUID == 0)) || { command -v sudo >/dev/null && sudo true; } ||
    die "the node needs root, and sudo is missing or refused: run this as root"
}

check_settings() {
  [[ $NODE_CGROUP =~ ^(v[12]|hybrid)$ ]] || die "NODE_CGROUP=$NODE_CGROUP: use v2, v1 or hybrid"
  [[ $NODE_DRIVER =~ ^(systemd|cgroupfs)$ ]] || die "NODE_DRIVER=$NODE_DRIVER: use systemd or cgroupfs"
  [[ $NODE_RUNTIME =~ ^(containerd|containerd-1\.6|dockershim)$ ]] ||
    die "NODE_RUNTIME=$NODE_RUNTIME: use containerd, containerd-1.6 or dockershim"
  [[ $NODE_OCI =~ ^(runc|crun)$ ]] || die "NODE_OCI=$NODE_OCI: use runc or crun"
  [[ $NODE_ALLOCATOR =~ ^(device-plugin|dra)$ ]] || die "NODE_ALLOCATOR=$NODE_ALLOCATOR: use device-plugin or dra"
  [[ $NODE_ALLOCATOR != dra || $NODE_RUNTIME == containerd ]] ||
    die "NODE_ALLOCATOR=dra needs CDI, which NODE_RUNTIME=$NODE_RUNTIME lacks: use containerd"
  [[ $NODE_GPUS =~ ^([1-9]|1[0-6])$ ]] || die "NODE_GPUS=$NODE_GPUS: use a number from 1 to 16"
}

check_namespaces() {
  local cause
  cause=$(unshare --mount --net --pid --uts --ipc --cgroup --fork --mount-proc true 2>&1) ||
    die "cannot create namespaces ($cause): use a virtual machine or a privileged container"
}

check_overlay() {
  local cause dir
  cause=$(unshare --mount sh -ec 'mount -t tmpfs tmpfs /run; cd /run; mkdir upper work root
    mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work overlay root' 2>&1) ||
    die "cannot mount an overlay of / ($cause): run 'modprobe overlay', or use a virtual machine"
  for dir in /usr /etc /var; do
    ! mountpoint -q "$dir" ||
      die "$dir is a mount of its own, so an overlay of / lacks it: use a machine with one root filesystem"
  done
}

check_cgroups() {
  local controller dir
  if [[ $NODE_CGROUP != v1 ]]; then
    [[ -n $(cgroup_mount '') ]] ||
      die "cgroup v2 is not mounted: boot with systemd.unified_cgroup_hierarchy=1, or set NODE_CGROUP=v1"
  fi
  if [[ $NODE_CGROUP != v2 ]]; then
    for controller in cpu cpuacct cpuset devices freezer memory pids name=systemd; do
      [[ -n $(cgroup_mount "$controller") ]] ||
        die "cgroup v1 has no $controller hierarchy: boot with systemd.unified_cgroup_hierarchy=0, or set NODE_CGROUP=v2"
    done
  fi
  for dir in $(own_cgroups); do
    [[ -w $dir ]] || die "cannot create a cgroup in $dir: use a virtual machine or a privileged container"
  done
}

check_dockershim() {
  [[ $NODE_CGROUP == v1 ]] || die "NODE_RUNTIME=dockershim runs on cgroup v1 only: set NODE_CGROUP=v1"
  installed old-kubernetes || command -v micromamba >/dev/null ||
    die "dockershim needs Kubernetes $OLD_KUBERNETES_VERSION from conda-forge: put micromamba on the PATH and run '$here/install --all'"
}

check_join() {
  local state=$state_root/$NODE_JOIN
  running init || die "NODE_JOIN=$NODE_JOIN: that node is not up: start it with '$(NODE_NAME=$NODE_JOIN hint up)'"
  ! is_worker || die "NODE_JOIN=$NODE_JOIN: that node is a worker itself: use NODE_JOIN=$(<"$state/control-plane")"
}

check_machine() {
  check_settings
  command -v apt-get >/dev/null || die "apt-get is missing: the node needs Debian or Ubuntu"
  [[ $NODE_RUNTIME != dockershim ]] || check_dockershim
  check_namespaces
  check_overlay
  check_cgroups
}

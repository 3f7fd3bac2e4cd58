# shellcheck shell=bash disable=SC2154
# The node's disk: an overlay of the machine's root at $root, with every change kept in memory.

make_disk() {
  local disk=$state/disk
  mkdir "$disk"
  mount -t tmpfs -o mode=755 tmpfs "$disk"
  mkdir "$disk"/{upper,work,root}
  mount -t overlay -o "lowerdir=/,upperdir=$disk/upper,workdir=$disk/work" overlay "$root"
  mount_volumes
  remove_machine_settings
  cp -r --remove-destination "$here/rootfs/." "$root"
  link_programs
  name_node
  enable_unit sysinit.target systemd-journald
  enable_unit sockets.target dbus.socket
}

# An overlay cannot hold the runtime's own overlays, and the machine may have data in these directories.
mount_volumes() {
  local dir
  for dir in "$root"/var/lib/{containerd,docker,etcd,kubelet}; do
    [[ ! -L $dir ]] || rm "$dir"
    mkdir -p "$dir"
    mount -t tmpfs -o mode=755 tmpfs "$dir"
  done
}

# None of the machine's services or settings may take effect on the node.
# policy-rc.d, common in container images, stops packages from starting their services.
# Without man-db's auto-update, installing a man page does not cost seconds of indexing.
remove_machine_settings() {
  rm -rf "${root:?}"/etc/{systemd/system,cni,containerd,docker,kubernetes,gpuhotplug,fstab,hostname,hosts,machine-id} \
    "$root"/lib/systemd/{system/*.wants,system-generators} \
    "$root"/{root/.kube,usr/sbin/policy-rc.d,var/lib/gpuhotplug,var/lib/cni,var/lib/man-db/auto-update,var/log/pods,var/log/containers}
}

link_programs() {
  local kubernetes=kubernetes
  [[ $NODE_RUNTIME != dockershim ]] || kubernetes=old-kubernetes
  ln -sf "$(part_dir "$kubernetes")"/bin/kube{-apiserver,-controller-manager,-scheduler,let,ctl} \
    "$(part_dir etcd)"/bin/* "$(part_dir runc)"/bin/* "$(part_dir device-plugin)"/bin/* "$root/usr/local/bin/"
  ! installed helm || ln -sf "$(part_dir helm)/bin/helm" "$root/usr/local/bin/"
  ! installed prometheus || ln -sf "$(part_dir prometheus)"/usr/bin/prom{etheus,tool} "$root/usr/local/bin/"
}

name_node() {
  echo "$NODE_NAME" >"$root/etc/hostname"
  printf '127.0.0.1 localhost\n%s %s\n' "$(node_address)" "$NODE_NAME" >"$root/etc/hosts"
  openssl rand -hex 16 >"$root/etc/machine-id" # Without an ID, systemd enables every unit, as on a first boot.
}

# enable_unit TARGET UNIT...
enable_unit() {
  local unit
  for unit in "${@:2}"; do
    systemctl --quiet --root "$root" add-wants "$1" "$unit"
  done
}

# fill_in FILE NAME VALUE: replaces @NAME@ in a file that came from rootfs/.
fill_in() { sed -i "s|@$2@|$3|" "$root$1"; }

# shellcheck shell=bash disable=SC2154
# The container runtime. Another one needs a function like this, its own files in
# rootfs/, and a unit that is ordered before the kubelet's.

configure_containerd() {
  local systemd_cgroup=false
  [[ $NODE_DRIVER != systemd ]] || systemd_cgroup=true
  ln -sf "$(part_dir containerd)"/bin/* "$root/usr/local/bin/"
  fill_in /etc/containerd/config.toml SYSTEMD_CGROUP "$systemd_cgroup"
  fill_in /etc/containerd/config.toml CNI_DIR "$(part_dir debs)/usr/lib/cni"
  fill_in /etc/systemd/system/load-images.service IMAGES_DIR "$(part_dir images)"
  fill_in /etc/systemd/system/kubelet.service CRI_SOCKET /run/containerd/containerd.sock
  enable_unit multi-user.target containerd load-images
}

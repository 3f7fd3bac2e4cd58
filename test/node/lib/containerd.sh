# shellcheck shell=bash disable=SC2154
# containerd as the kubelet's runtime.

# configure_containerd PART IMPORT_FLAGS
configure_containerd() {
  local systemd_cgroup=false
  [[ $NODE_DRIVER != systemd ]] || systemd_cgroup=true
  ln -sf "$(part_dir "$1")"/bin/* "$root/usr/local/bin/"
  fill_in /etc/containerd/config.toml SYSTEMD_CGROUP "$systemd_cgroup"
  fill_in /etc/containerd/config.toml CNI_DIR "$(part_dir debs)/usr/lib/cni"
  fill_in /etc/systemd/system/load-images.service LOAD "ctr --namespace k8s.io images import $2"
  fill_in /etc/systemd/system/kubelet.service RUNTIME_FLAGS --container-runtime-endpoint=unix:///run/containerd/containerd.sock
  enable_unit multi-user.target containerd
}

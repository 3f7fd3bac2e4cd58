# shellcheck shell=bash disable=SC2154
# Docker under the kubelet's dockershim. As on a real node, Docker's containerd has the usual socket and serves no CRI.

configure_dockershim() {
  local dir
  dir=$(part_dir docker)
  find "$dir"/usr/{bin,sbin} -maxdepth 1 \( -name 'docker*' -o -name 'containerd*' \) -exec ln -sft "$root/usr/local/bin" {} +
  ln -sf "$dir/usr/bin/tini-static" "$root/usr/local/bin/docker-init"
  printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n' >"$root/etc/containerd/config.toml"
  fill_in /etc/systemd/system/docker.service CGROUP_DRIVER "$NODE_DRIVER"
  fill_in /etc/systemd/system/load-images.service LOAD 'docker load --input'
  fill_in /etc/systemd/system/kubelet.service RUNTIME_FLAGS \
    "--network-plugin=cni --cni-bin-dir=$(part_dir debs)/usr/lib/cni --pod-infra-container-image=localhost/pause:1"
  enable_unit multi-user.target containerd docker
}

# shellcheck shell=bash disable=SC2154
# Sets up the runtimes that NODE_RUNTIME and NODE_OCI name.

configure_runtime() {
  case $NODE_RUNTIME in
  containerd) configure_containerd containerd --local ;;
  containerd-1.6) configure_containerd old-containerd '' ;;
  dockershim) configure_dockershim ;;
  esac
  fill_in /usr/local/bin/oci-runtime OCI "$NODE_OCI"
  fill_in /usr/local/bin/crun CRUN_DIR "$(part_dir crun)"
  fill_in /etc/systemd/system/load-images.service IMAGES_DIR "$(part_dir images)"
  enable_unit multi-user.target load-images
}

# shellcheck shell=bash disable=SC2154
# GPUs without hardware. No driver owns their device numbers, so open() fails with
# ENXIO where the cgroup allows the device and with EPERM where it does not.

# As on real machines, the index is not the minor, and no two nodes of a cluster have the same UUID.
list_gpus() {
  local index
  for ((index = 0; index < NODE_GPUS; index++)); do
    printf 'GPU-%08d-%04d-4000-8000-%012d %d 00000000:%02X:00.0 Stand-in GPU\n' \
      "$index" "$(<"$state/number")" "$index" $((NODE_GPUS - 1 - index)) $((0x10 + index))
  done
}

install_driver() {
  local dir lib
  lib=$root/usr/lib/$(uname -m)-linux-gnu
  rm -f "$lib"/lib{cuda,nvidia-}* "$root/usr/bin/nvidia-smi"
  cp --no-dereference "$(part_dir standin)"/lib* "$lib/"
  cp "$(part_dir standin)/nvidia-smi" "$root/usr/bin/"
  ldconfig -r "$root"
  for dir in "$root"/etc/nvml-standin{,-plugin}; do
    mkdir -p "$dir"
    list_gpus >"$dir/gpus"
    touch "$dir"/{processes,faults}
  done
}

# Both units are present if their programs are installed, so that a test can switch a running node.
configure_allocator() {
  if installed dra-driver && installed toolkit; then
    ln -sf "$(part_dir dra-driver)"/bin/* "$root/usr/local/bin/"
    fill_in /etc/systemd/system/nvidia-dra-driver.service CDI_HOOK "$(part_dir toolkit)/bin/nvidia-cdi-hook"
  else
    rm "$root"/etc/systemd/system/nvidia-{dra-driver,device-classes}.service
  fi
  if [[ $NODE_ALLOCATOR == dra ]]; then
    enable_unit multi-user.target nvidia-dra-driver
  else
    enable_unit multi-user.target nvidia-device-plugin
  fi
}

# The kernel assigns this major at run time, so another driver may have the usual number.
uvm_major() {
  local major=509
  while grep -q "^$major " /proc/devices; do major=$((major - 1)); done
  echo "$major"
}

make_device_files() {
  local minor
  for ((minor = 0; minor < NODE_GPUS; minor++)); do
    mknod -m 666 "$root/dev/nvidia$minor" c 195 "$minor"
  done
  mknod -m 666 "$root/dev/nvidiactl" c 195 255
  mknod -m 666 "$root/dev/nvidia-uvm" c "$(uvm_major)" 0
  mknod -m 666 "$root/dev/nvidia-uvm-tools" c "$(uvm_major)" 1
}

proc_devices() {
  sed -e '/ nvidia/d' -e "/^Character/a 195 nvidia\n195 nvidiactl\n$(uvm_major) nvidia-uvm" /proc/devices
}

proc_version() {
  echo "NVRM version: NVIDIA UNIX Open Kernel Module for $(uname -m)  $(<"$(part_dir standin)/version")  Release Build"
}

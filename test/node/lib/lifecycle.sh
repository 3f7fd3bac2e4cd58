# shellcheck shell=bash disable=SC2154
# The commands up, reboot and down.

ready_timeout=180

# Only one of these commands runs at a time for each node name.
lock_node() {
  mkdir -p "$state_root"
  lock=$state.lock # By the time of the trap, $state may be that of another node of the cluster.
  until [[ $lock -ef /dev/fd/9 ]]; do # The previous holder removes the file that we waited on.
    exec 9>"$lock"
    flock 9
  done
  trap 'rm -f "$lock"' EXIT
}

stopped() { ! running "$1"; }

# The kernel ends a PID namespace with its init.
kill_init() {
  running init || return 0
  kill -KILL "$pid" 2>/dev/null || true
  each_cgroup thaw_cgroup
}

booted() {
  running init && return
  [[ ! -s $state/supervisor ]] || running supervisor && return 1
  cat "$state/log" >&2
  node_down
  die "node $NODE_NAME did not boot"
}

device_plugin_ready() {
  inside systemctl --quiet is-active nvidia-device-plugin &&
    [[ $(inside kubectl --request-timeout=5s get node "$NODE_NAME" -o 'jsonpath={.status.allocatable.nvidia\.com/gpu}') == "$(<"$state/gpus")" ]]
}

# The kubelet deletes the node's ResourceSlices when it starts, so a slice is not from before a reboot.
dra_driver_ready() {
  inside systemctl --quiet is-active nvidia-dra-driver &&
    [[ -n $(inside kubectl --request-timeout=5s get resourceslices --field-selector "spec.nodeName=$NODE_NAME" -o name) ]]
}

# This asks the node and not NODE_ALLOCATOR, because a test may have switched the node before a reboot.
gpus_ready() {
  if inside test -L /etc/systemd/system/multi-user.target.wants/nvidia-dra-driver.service; then
    dra_driver_ready
  else
    device_plugin_ready
  fi
}

# After a reboot the API server still has the old status: the boot ID tells the old status from the new.
ready() {
  local status='{.status.nodeInfo.bootID} {.status.conditions[?(@.type=="Ready")].status}'
  status+='{.spec.taints[?(@.key!="node.kubernetes.io/unschedulable")]}'
  booted && { is_worker || inside systemctl --quiet is-active kube-scheduler kube-controller-manager 2>/dev/null; } &&
    [[ $(inside kubectl --request-timeout=5s get node "$NODE_NAME" -o "jsonpath=$status" 2>/dev/null) == \
      "$(<"$state/boot-id") True" ]] &&
    gpus_ready 2>/dev/null &&
    inside kubectl --request-timeout=5s get serviceaccount/default configmap/kube-root-ca.crt >/dev/null 2>&1
}

wait_until_ready() {
  wait_until "$ready_timeout" booted || die "node $NODE_NAME does not boot: see $state/log, then run '$(hint down)'"
  connect_node
  if ! wait_interval=0.3 wait_until "$ready_timeout" ready; then
    inside journalctl --no-pager --lines 40 >&2 || cat "$state/log" >&2
    die "node $NODE_NAME is not ready after $ready_timeout s: look around with '$(hint shell)', then run '$(hint down)'"
  fi
  say "Node $NODE_NAME is ready after $SECONDS s"
}

node_up() {
  local part
  stopped supervisor || die "node $NODE_NAME is already up: run '$(hint down)' first, or choose another name"
  check_machine
  [[ -z $NODE_JOIN ]] || check_join
  for part in "${parts[@]}"; do
    installed "$part" || die "$part is missing from $cache or out of date: run $here/install"
  done
  for part in $(flavour_parts); do
    installed "$part" || die "$part is missing from $cache or out of date: run '$here/install --all'"
  done
  node_down
  mkdir "$state"
  plan_cgroups
  plan_network
  echo "$NODE_GPUS" >"$state/gpus"
  trap 'node_down; exit 130' INT TERM HUP
  setsid --fork unshare --mount "$here/supervise" "$state" </dev/null >"$state/log" 2>&1 9>&-
  wait_until_ready
}

node_reboot() {
  require_init
  touch "$state/reboot"
  kill_init
  wait_until 60 test ! -e "$state/reboot" || die "node $NODE_NAME does not stop: see $state/log"
  wait_until_ready
}

# This also works for a node that is still booting, whose init is not known yet.
killed() {
  kill_init
  stopped supervisor && stopped init
}

# A worker cannot outlive its cluster: a new node of the same name would have another CA.
node_down() {
  local worker
  [[ -d $state ]] || return 0
  for worker in $(workers_of "$NODE_NAME"); do NODE_NAME=${worker##*/} "$self" down; done
  rm -f "$state/reboot"
  wait_until 60 killed || die "node $NODE_NAME does not stop: look for processes in state D"
  each_cgroup remove_cgroup
  rm -rf "$state"
}

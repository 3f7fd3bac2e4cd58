#!/bin/sh
# Prints what the kernel lets each container, given as POD:PID, do with the GPUs. It runs on the test node.
# The daemon stands still until stdin ends, so that the caller can read the kubelet's books at the same instant.
main_pid() { systemctl show --property MainPID --value gpuhotplugd; }

daemon=$(main_pid)
if [ "$daemon" != 0 ]; then
  trap 'kill -s CONT "$daemon"' EXIT
  kill -s STOP "$daemon"
  while grep -sL '^State:.[TZ]' /proc/"$daemon"/task/*/status | grep -q .; do :; done
fi
# A probe would hang in a cgroup that the daemon has frozen.
[ -z "$(ls /run/gpuhotplug/frozen 2>/dev/null)" ] || exit 1

for container; do
  pod=${container%:*} pid=${container#*:}
  if [ -d /sys/fs/cgroup/devices ]; then
    cgroup=/sys/fs/cgroup/devices$(sed -n 's/^[0-9]*:devices://p' "/proc/$pid/cgroup")
  else
    cgroup=/sys/fs/cgroup$(sed -n 's/^0:://p' "/proc/$pid/cgroup")
  fi
  case $cgroup in */kubepods*) ;; *) continue ;; esac # it has just ended
  # The probe opens the node's own device nodes, so the container's /dev does not matter.
  (echo 0 >"$cgroup/cgroup.procs" && exec "/proc/$pid/root/probe" scan) | sed -n "s/\(.*\) allowed$/$pod opens \1/p"
  while read -r process; do
    readlink /proc/"$process"/fd/*
  done <"$cgroup/cgroup.procs" | sed -n "s|^/dev/\(nvidia[0-9]*\).*|$pod holds \1|p"
done
echo end
read -r _
[ "$(main_pid)" = "$daemon" ]

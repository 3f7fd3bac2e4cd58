#!/bin/sh
# On removal dpkg passes "remove" and rpm passes 0. An upgrade leaves the daemon running until it is restarted.
set -eu

case "${1:-}" in
remove | 0) ;;
*) exit 0 ;;
esac

if [ -d /run/systemd/system ]; then
	systemctl stop gpuhotplugd.service || true
fi
if command -v systemctl >/dev/null; then
	systemctl --no-reload disable gpuhotplugd.service || true
fi

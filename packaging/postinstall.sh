#!/bin/sh
# dpkg passes "configure" and the version before, if any. rpm passes the number of versions now installed.
set -eu

case "${1:-}:${2:-}" in
configure: | 1:)
	echo "To start gpuhotplug:"
	echo "  gpuhotplugctl setup --kubeconfig ADMIN_KUBECONFIG"
	echo "  systemctl enable --now gpuhotplugd"
	;;
esac

# There is no systemd to tell while an image is being built.
[ -d /run/systemd/system ] || exit 0

systemctl daemon-reload || true
# This starts nothing that was not running. Workloads keep their GPUs across it.
systemctl try-restart gpuhotplugd.service ||
	echo "gpuhotplugd did not restart: see 'journalctl -u gpuhotplugd'" >&2

#!/bin/sh
# On removal dpkg passes "remove" and rpm passes 0. An upgrade leaves the daemon running until it is restarted.
set -eu

case "${1:-}" in
remove | 0) ;;
*) exit 0 ;;
esac

warn_of_gpus() {
	echo "warning: $1"
	echo "Their containers keep them, and their slave pods keep them reserved until somebody deletes those."
	echo "To take them back, install gpuhotplug again, start it and run 'gpuhotplugctl detach --all'."
}

if [ -d /run/systemd/system ]; then
	# systemd makes this folder at the first start, wherever the ledger is.
	if [ -d /var/lib/gpuhotplug ]; then
		if ! attached=$(gpuhotplugctl list 2>/dev/null); then
			warn_of_gpus "gpuhotplugd does not answer, so GPUs may still be attached." >&2
		elif [ -n "$attached" ]; then
			warn_of_gpus "these GPUs are still attached:
$attached" >&2
		fi
	fi
	systemctl stop gpuhotplugd.service || true
fi
if command -v systemctl >/dev/null; then
	systemctl --no-reload disable gpuhotplugd.service || true
fi

#!/bin/sh
# The ledger and the credential stay, even on purge: containers may still have GPUs, and a new install takes them over.
set -eu

if [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
fi

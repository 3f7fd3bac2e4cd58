# shellcheck shell=bash disable=SC2034
# What the test node runs. Packages from apt come in the distribution's version.

KUBERNETES_VERSION=1.34.3 # must be on conda-forge
ETCD_VERSION=3.6.17       # the 3.4 of Debian and conda-forge is too old for the API server's watches
CONTAINERD_VERSION=2.3.7
RUNC_VERSION=1.4.1
DEVICE_PLUGIN_VERSION=0.20.2
GO_NVML_VERSION=0.13.4-1 # its nvml.h is the stand-in driver's interface

# For the chart: its tests, `make lint` and `make push`.
HELM_VERSION=4.2.0 # must be on conda-forge

# These are for the other flavours.
TOOLKIT_VERSION=1.20.2 # the version that the device plugin generates CDI specs with
DRA_DRIVER_VERSION=0.4.1
OLD_CONTAINERD_VERSION=1.6.36
OLD_KUBERNETES_VERSION=1.23.6 # the last minor release with dockershim; must be on conda-forge

# For `make bench-fleet`.
KWOK_VERSION=0.8.0

# For `make test-nvidia`.
NVIDIA_DRIVER_SUITE=bookworm # Debian 12, which has driver 535
CUDA_COMPAT_VERSION=595.45.04
PYTORCH_VERSION=2.10.0

// The stand-in for libcuda.so.1. A GPU counts when its node and the control nodes may be opened.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_INITIALIZED = 3, NO_DEVICE = 100, JIT_COMPILER_NOT_FOUND = 221 };

static int gpus;

// No driver owns the numbers, so ENXIO is the cgroup's yes. What is kept is an O_PATH descriptor, since no other can be had.
static int take(const char *path) {
  int fd = open(path, O_RDWR);
  if (fd >= 0) close(fd);
  return (fd >= 0 || errno == ENXIO) && open(path, O_PATH | O_CLOEXEC) >= 0;
}

int cuInit(unsigned flags) {
  if (!dlopen("libnvidia-ptxjitcompiler.so.1", RTLD_NOW)) return JIT_COMPILER_NOT_FOUND;
  if (gpus) return SUCCESS;
  if (!take("/dev/nvidiactl") || !take("/dev/nvidia-uvm")) return NO_DEVICE;
  for (int minor = 0; minor < 64; minor++) {
    char path[32];
    snprintf(path, sizeof path, "/dev/nvidia%d", minor);
    gpus += take(path);
  }
  return gpus ? SUCCESS : NO_DEVICE;
}

int cuDeviceGetCount(int *count) {
  *count = gpus;
  return gpus ? SUCCESS : NOT_INITIALIZED;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
  *context = &gpus;
  return gpus ? SUCCESS : NOT_INITIALIZED;
}

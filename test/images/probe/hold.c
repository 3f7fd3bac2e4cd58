// Processes that keep a device as a GPU workload would, or as one that hides would.
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "probe.h"

// O_PATH, because no driver answers a full open of a stand-in GPU.
int open_handle(const char *path) {
  int fd = open(path, O_PATH);
  if (fd < 0) err(1, "open %s", path);
  return fd;
}

void keep_holding(void) {
  announce_ready();
  for (;;) pause();
}

void hold(char **args) {
  open_handle(args[0]);
  keep_holding();
}

void cling(char **args) {
  signal(SIGTERM, SIG_IGN);
  hold(args);
}

void hold_named(char **args) {
  if (prctl(PR_SET_NAME, args[0]) != 0) err(1, "set name");
  hold(args + 1);
}

static pthread_barrier_t thread_holds;

static void *hold_unshared(void *path) {
  // The runtime's default seccomp profile forbids unshare, but not close_range (Linux 5.9), which can do the same.
  if (unshare(CLONE_FILES) != 0 && close_range(~0U, ~0U, CLOSE_RANGE_UNSHARE) != 0) err(1, "unshare file table");
  open_handle(path);
  release_inherited();
  pthread_barrier_wait(&thread_holds);
  for (;;) pause();
}

// The descriptor shows only in /proc/PID/task/TID/fd.
void hold_in_thread(char **args) {
  pthread_t thread;
  pthread_barrier_init(&thread_holds, NULL, 2);
  if ((errno = pthread_create(&thread, NULL, hold_unshared, args[0])) != 0) err(1, "start thread");
  pthread_barrier_wait(&thread_holds);
  keep_holding();
}

// Any PID that a scan finds is gone about a millisecond later.
void hop(char **args) {
  open_handle(args[0]);
  announce_ready();
  for (;;) {
    if (fork() > 0) _exit(0);
    usleep(1000);
  }
}

// A private mapping, because a shared one of /dev/zero is turned into anonymous memory.
void hold_mapping(char **args) {
  int fd = open(args[0], O_RDONLY);
  if (fd < 0) err(1, "open %s", args[0]);
  if (mmap(NULL, 4096, PROT_READ, MAP_PRIVATE, fd, 0) == MAP_FAILED) err(1, "map %s", args[0]);
  close(fd);
  keep_holding();
}

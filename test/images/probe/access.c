// The kernel's answer to opening a device.
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "probe.h"

static const char ALLOWED[] = "allowed", DENIED[] = "denied", ABSENT[] = "absent";

// The cgroup is asked before the driver. So ENXIO, "no such driver", means that the cgroup said yes.
static const char *try_open(const char *path) {
  struct stat status;
  if (stat(path, &status) == 0 && !S_ISCHR(status.st_mode)) return "not a character device";
  int fd = open(path, O_RDWR | O_NONBLOCK | O_NOCTTY);
  if (fd >= 0) {
    close(fd);
    return ALLOWED;
  }
  switch (errno) {
  case ENXIO: return ALLOWED;
  case EPERM: return DENIED;
  case ENOENT: return ABSENT;
  default: return strerror(errno);
  }
}

void probe_paths(char **paths) {
  for (; *paths; paths++) puts(try_open(*paths));
}

void scan(char **args) {
  glob_t found;
  int result = glob("/dev/nvidia*", GLOB_ERR, NULL, &found);
  if (result == GLOB_NOMATCH) return;
  if (result != 0) err(1, "list /dev");
  for (char **path = found.gl_pathv; *path; path++) printf("%s %s\n", *path + strlen("/dev/"), try_open(*path));
}

static volatile sig_atomic_t terminated;

static void note_termination(int signal_number) { terminated = 1; }

static bool stdin_ended(void) {
  char discarded[256];
  struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
  return poll(&input, 1, 0) > 0 && read(STDIN_FILENO, discarded, sizeof discarded) <= 0;
}

void watch(char **args) {
  unsigned long allowed = 0, denied = 0, absent = 0, other = 0;
  signal(SIGTERM, note_termination);
  fputs("watching\n", stderr);
  do {
    const char *answer = try_open(args[0]);
    if (answer == ALLOWED) allowed++;
    else if (answer == DENIED) denied++;
    else if (answer == ABSENT) absent++;
    else other++;
  } while (!terminated && !stdin_ended());
  printf("allowed=%lu denied=%lu absent=%lu other=%lu\n", allowed, denied, absent, other);
}

static unsigned parse_number(const char *text) {
  char *end;
  unsigned long number = strtoul(text, &end, 10);
  if (end == text || *end != '\0') errx(2, "%s is not a number", text);
  return number;
}

void make_node(char **args) {
  umask(0);
  if (mknod(args[0], S_IFCHR | 0666, makedev(parse_number(args[1]), parse_number(args[2]))) != 0)
    err(1, "mknod %s", args[0]);
}

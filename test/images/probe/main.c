#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "probe.h"

static const struct mode {
  const char *name, *usage;
  int arguments;
  bool holds;
  void (*run)(char **args);
} modes[] = {
    {"scan", "", 0, false, scan},
    {"watch", " PATH", 1, false, watch},
    {"mknod", " PATH MAJOR MINOR", 3, false, make_node},
    {"hold", " PATH", 1, true, hold},
    {"cling", " PATH", 1, true, cling},
    {"thread", " PATH", 1, true, hold_in_thread},
    {"hop", " PATH", 1, true, hop},
    {"named", " NAME PATH", 2, true, hold_named},
    {"map", " PATH", 1, true, hold_mapping},
    {"send", " SOCKET PATH", 2, false, send_handle},
    {"receive", " SOCKET", 1, true, receive_handle},
    {NULL},
};

static int usage(void) {
  fputs("usage: probe /PATH...\n", stderr);
  for (const struct mode *mode = modes; mode->name; mode++)
    fprintf(stderr, "       probe %s%s%s\n", mode->holds ? "[-d] " : "", mode->name, mode->usage);
  return 2;
}

static void quit(int signal_number) { _exit(128 + signal_number); }

int main(int argc, char **argv) {
  bool background = argc > 1 && strcmp(argv[1], "-d") == 0;
  char **args = argv + 1 + background;
  int count = argc - 1 - background;
  if (count < 1) return usage();

  // A path needs a slash, so that a misspelt mode is not answered with "absent".
  if (!background && strchr(args[0], '/')) {
    probe_paths(args);
    return 0;
  }

  const struct mode *mode = modes;
  while (mode->name && strcmp(mode->name, args[0]) != 0) mode++;
  if (!mode->name || mode->arguments != count - 1 || (background && !mode->holds)) return usage();

  if (getpid() == 1) signal(SIGTERM, quit); // the kernel gives PID 1 only the signals that it handles
  if (background) start_background();
  mode->run(args + 1);
  return 0;
}

// -d: the holder goes on in a child, and the command returns once the child is ready.
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "probe.h"

static int ready_pipe = -1;

// Returns in the child only.
void start_background(void) {
  int ends[2];
  if (pipe(ends) != 0) err(1, "pipe");
  pid_t child = fork();
  if (child < 0) err(1, "fork");
  if (child == 0) {
    setsid();
    close(ends[0]);
    ready_pipe = ends[1];
    return;
  }
  char byte;
  close(ends[1]);
  if (read(ends[0], &byte, 1) != 1) exit(1); // the child has said why
  printf("%d\n", child);
  exit(0);
}

// `kubectl exec` waits until every copy of its streams is closed, in every file table.
void release_inherited(void) {
  if (ready_pipe < 0) return;
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) close(fd);
  close(ready_pipe);
}

void announce_ready(void) {
  if (ready_pipe < 0) return;
  if (write(ready_pipe, "", 1) != 1) err(1, "report to the parent");
  release_inherited();
  ready_pipe = -1;
}

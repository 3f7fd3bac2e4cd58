// PID 1 of the sandbox and of every test container.
#include <signal.h>
#include <unistd.h>

static void quit(int signal_number) { _exit(0); }

int main(void) {
  signal(SIGTERM, quit); // the kernel gives PID 1 only the signals that it handles
  signal(SIGINT, quit);
  signal(SIGCHLD, SIG_IGN); // the kernel then reaps the children
  for (;;) pause();
}

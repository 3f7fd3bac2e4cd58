// Hands a descriptor to another container of the pod. An abstract socket needs no shared volume.
#include <err.h>
#include <errno.h>
#include <stddef.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "probe.h"

enum { CONNECT_ATTEMPTS = 1000, CONNECT_PAUSE_US = 10 * 1000 };

// One byte of data with room for one descriptor.
struct envelope {
  char byte;
  struct iovec data;
  struct msghdr message;
  _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
};

static void prepare(struct envelope *e) {
  memset(e, 0, sizeof *e);
  e->data = (struct iovec){&e->byte, 1};
  e->message = (struct msghdr){
      .msg_iov = &e->data, .msg_iovlen = 1, .msg_control = e->control, .msg_controllen = sizeof e->control};
}

static socklen_t abstract_address(const char *name, struct sockaddr_un *address) {
  size_t length = strlen(name);
  if (length >= sizeof address->sun_path) errx(2, "socket name %s is too long", name);
  *address = (struct sockaddr_un){.sun_family = AF_UNIX};
  memcpy(address->sun_path + 1, name, length);
  return offsetof(struct sockaddr_un, sun_path) + 1 + length;
}

void send_handle(char **args) {
  struct sockaddr_un address;
  socklen_t length = abstract_address(args[0], &address);
  int handle = open_handle(args[1]), peer = socket(AF_UNIX, SOCK_STREAM, 0);
  for (int attempt = 1; connect(peer, (struct sockaddr *)&address, length) != 0; attempt++) {
    if (errno != ECONNREFUSED || attempt == CONNECT_ATTEMPTS) err(1, "connect to %s", args[0]);
    usleep(CONNECT_PAUSE_US);
  }

  struct envelope e;
  prepare(&e);
  struct cmsghdr *header = CMSG_FIRSTHDR(&e.message);
  *header = (struct cmsghdr){.cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS, .cmsg_len = CMSG_LEN(sizeof handle)};
  memcpy(CMSG_DATA(header), &handle, sizeof handle);
  if (sendmsg(peer, &e.message, 0) != 1) err(1, "send to %s", args[0]);
  // A descriptor in flight is in no process's table: stay until it has arrived.
  if (read(peer, &e.byte, 1) != 1) errx(1, "%s did not take the descriptor", args[0]);
}

void receive_handle(char **args) {
  struct sockaddr_un address;
  socklen_t length = abstract_address(args[0], &address);
  int listener = socket(AF_UNIX, SOCK_STREAM, 0);
  if (bind(listener, (struct sockaddr *)&address, length) != 0 || listen(listener, 1) != 0)
    err(1, "listen on %s", args[0]);
  announce_ready(); // before it holds, or the caller could never start the sender

  struct envelope e;
  prepare(&e);
  int peer = accept(listener, NULL, NULL);
  close(listener);
  if (peer < 0 || recvmsg(peer, &e.message, 0) != 1 || !CMSG_FIRSTHDR(&e.message)) errx(1, "no descriptor came");
  if (write(peer, "", 1) != 1) err(1, "answer the sender");
  close(peer);
  keep_holding();
}

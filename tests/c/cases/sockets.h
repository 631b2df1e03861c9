/* Sockets for the cases to use. */
#include "check.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/time.h>

/* Any other type is that of a Unix socket. */
enum { TCP = -1 };

static inline void set_timeouts(int fd, long microseconds) {
    struct timeval time = {.tv_usec = microseconds};
    CHECK(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &time, sizeof time) == 0);
    CHECK(setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &time, sizeof time) == 0);
}

static inline void connect_pair(int type, int ends[2]) {
    if (type != TCP) {
        CHECK(socketpair(AF_UNIX, type, 0, ends) == 0);
        return;
    }
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    CHECK(bind(listener, (void *)&address, size) == 0 && listen(listener, 1) == 0);
    CHECK(getsockname(listener, (void *)&address, &size) == 0);
    CHECK(connect(ends[0] = socket(AF_INET, SOCK_STREAM, 0), (void *)&address, size) == 0);
    CHECK((ends[1] = accept(listener, NULL, NULL)) >= 0 && close(listener) == 0);
    for (int at = 0; at < 2; at++) CHECK(setsockopt(ends[at], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0);
}

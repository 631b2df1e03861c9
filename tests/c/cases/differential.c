/* The same calls are made through the library and straight to the kernel, and must have the same
 * results. On a plain pthread, the library's calls are the kernel's. */
#include "check.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/time.h>
#include <sys/un.h>

enum { SEEDS = 24, STEPS = 30, TCP = -1 };

struct script {
    unsigned seed;
    int type;
    char results[STEPS * 64];
};

static void set_timeouts(int fd, long microseconds) {
    struct timeval time = {.tv_usec = microseconds};
    CHECK(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &time, sizeof time) == 0);
    CHECK(setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &time, sizeof time) == 0);
}

static void connect_pair(int type, int ends[2]) {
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

static void *play(void *argument) {
    static const int flags[] = {0,       0,           MSG_DONTWAIT, MSG_PEEK, MSG_WAITALL,
                                MSG_OOB, MSG_ERRQUEUE, MSG_PEEK | MSG_WAITALL};
    struct script *script = argument;
    char *next = script->results;
    int ends[2];
    connect_pair(script->type, ends);
    for (int at = 0; at < 2; at++) set_timeouts(ends[at], 1000);
    for (int step = 0; step < STEPS; step++) {
        int fd = ends[rand_r(&script->seed) % 2], size = 1 + rand_r(&script->seed) % 9;
        int call = rand_r(&script->seed) % 25, flag = flags[rand_r(&script->seed) % 8];
        char buffer[10] = "";
        long result = call == 0   ? shutdown(fd, size % 3)
                      : call < 10 ? arachne_send(fd, "abcdefghi", size, 0)
                      : call < 13 ? arachne_read(fd, buffer, size)
                                  : arachne_recv(fd, buffer, size, flag);
        next += sprintf(next, "%d/%x/%d: %ld %d %s\n", call, flag, size, result, result < 0 ? errno : 0, buffer);
    }
    CHECK(arachne_close(ends[0]) == 0 && arachne_close(ends[1]) == 0);
    return NULL;
}

CASE(socket_calls_give_the_kernels_results_under_each_flag) {
    static const int types[] = {TCP, SOCK_STREAM, SOCK_SEQPACKET};
    init_one_core();
    for (unsigned seed = 0; seed < SEEDS; seed++) {
        struct script kernel = {.seed = seed, .type = types[seed % 3]}, ours = kernel;
        play(&kernel);
        finish(start(play, &ours));
        if (strcmp(kernel.results, ours.results) == 0) continue;
        fprintf(stderr, "seed %u\nkernel:\n%s\nours:\n%s", seed, kernel.results, ours.results);
        _exit(1);
    }
}

static int slow[2];

/* Keeps the connection moving, but too slowly for a call at the other end ever to finish. */
static void *trickle(void *unused) {
    static char taken[4096];
    while (arachne_send(slow[1], "x", 1, 0) == 1) {
        arachne_recv(slow[1], taken, sizeof taken, MSG_DONTWAIT);
        arachne_sleep(MILLISECOND);
    }
    return unused;
}

static void *time_out_in_whole_calls(void *unused) {
    enum { SIZE = 1 << 29 };
    char *buffer = calloc(SIZE, 1);
    int small = 4096;
    connect_pair(TCP, slow);
    set_timeouts(slow[0], 50000);
    CHECK(setsockopt(slow[0], SOL_SOCKET, SO_SNDBUF, &small, sizeof small) == 0);
    arachne_thread_id peer = start(trickle, NULL);
    CHECK(arachne_recv(slow[0], buffer, SIZE, MSG_WAITALL) < SIZE);
    CHECK(arachne_send(slow[0], buffer, SIZE, 0) < SIZE);
    CHECK(shutdown(slow[1], SHUT_RDWR) == 0);
    finish(peer);
    free(buffer);

    struct sockaddr_un address = {.sun_family = AF_UNIX};
    socklen_t size = sizeof address;
    int listener = socket(AF_UNIX, SOCK_STREAM, 0), fd;
    CHECK(bind(listener, (void *)&address, sizeof address.sun_family) == 0 && listen(listener, 0) == 0);
    CHECK(getsockname(listener, (void *)&address, &size) == 0);
    do set_timeouts(fd = socket(AF_UNIX, SOCK_STREAM, 0), 5000);
    while (arachne_connect(fd, (void *)&address, size) == 0);
    CHECK(errno == EAGAIN);
    return unused;
}

CASE(a_sockets_timeout_covers_a_whole_call) {
    init_one_core();
    finish(start(time_out_in_whole_calls, NULL));
}

/* The same calls are made through the library and straight to the kernel, and must have the same results. */
#include "sockets.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/un.h>

enum { SEEDS = 48, STEPS = 40 };

struct script {
    unsigned seed;
    int type, is_ours;
    char results[STEPS * 100];
};

#define CALL(name, ...) (script->is_ours ? arachne_##name(__VA_ARGS__) : name(__VA_ARGS__))

static void *play(void *argument) {
    static const int flags[] = {0,       0,           MSG_DONTWAIT, MSG_PEEK,  MSG_WAITALL,
                                MSG_OOB, MSG_ERRQUEUE, MSG_TRUNC,    MSG_PEEK | MSG_WAITALL};
    struct script *script = argument;
    char *next = script->results;
    int ends[2], file = memfd_create("text", 0);
    CHECK(write(file, "jklmnopqrstu", 12) == 12);
    connect_pair(script->type, ends);
    for (int at = 0; at < 2; at++) set_timeouts(ends[at], 1000);
    for (int step = 0; step < STEPS; step++) {
        int fd = ends[rand_r(&script->seed) % 2], size = rand_r(&script->seed) % 10;
        int call = rand_r(&script->seed) % 49, flag = flags[rand_r(&script->seed) % 9];
        char buffer[10] = "", text[] = "abcdefghi", *bytes = call / 4 < 6 ? text : buffer;
        struct iovec parts[] = {{bytes, size / 2}, {NULL, 0}, {bytes + size / 2, size - size / 2}};
        struct sockaddr_un from;
        struct msghdr message = {.msg_iov = parts, .msg_iovlen = 3};
        socklen_t from_size = sizeof from;
        off_t offset = step % 14;
        long result;
        switch (call / 4) {
        case 0: result = CALL(send, fd, text, size, 0); break;
        case 1: result = CALL(write, fd, text, size); break;
        case 2: result = CALL(writev, fd, parts, 3); break;
        case 3: result = CALL(sendmsg, fd, &message, flag & MSG_DONTWAIT); break;
        case 4: result = CALL(sendto, fd, text, size, 0, NULL, 0); break;
        case 5: result = CALL(sendfile, fd, file, &offset, size); break;
        case 6: result = CALL(read, fd, buffer, size); break;
        case 7: result = CALL(readv, fd, parts, 3); break;
        case 8: result = CALL(recvfrom, fd, buffer, size + !size, flag, (void *)&from, &from_size); break;
        case 9: result = CALL(recv, fd, buffer, size + !size, flag); break;
        case 10:
        case 11: parts[2].iov_len += !size, result = CALL(recvmsg, fd, &message, flag); break;
        default: result = shutdown(fd, size % 3);
        }
        next += sprintf(next, "%d/%x/%d: %ld %d %s %x %u %ld %x\n", call / 4, flag, size, result, result < 0 ? errno : 0,
                        buffer, message.msg_flags, from_size, (long)offset, fcntl(fd, F_GETFL));
    }
    CHECK(CALL(close, ends[0]) == 0 && CALL(close, ends[1]) == 0 && close(file) == 0);
    return NULL;
}

static void compare(arachne_routine play, struct script kernel) {
    struct script ours = kernel;
    unsigned seed = kernel.seed;
    ours.is_ours = 1;
    signal(SIGPIPE, SIG_IGN);
    play(&kernel);
    signal(SIGPIPE, SIG_DFL);
    finish(start(play, &ours));
    if (strcmp(kernel.results, ours.results) == 0) return;
    fprintf(stderr, "type %d, seed %u\nkernel:\n%s\nours:\n%s", kernel.type, seed, kernel.results, ours.results);
    _exit(1);
}

static const int types[] = {TCP, SOCK_STREAM, SOCK_SEQPACKET, SOCK_DGRAM};

CASE(socket_calls_give_the_kernels_results_under_each_flag) {
    init_one_core();
    for (unsigned seed = 0; seed < SEEDS; seed++) compare(play, (struct script){.seed = seed, .type = types[seed % 4]});
}

/* Resets the connection once the transfer at its other end has begun. */
static void *reset_later(void *argument) {
    int *ends = argument, is_receiving = ends[2], unread = 1;
    struct linger at_once = {1, 0};
    struct pollfd sent = {ends[1], POLLIN, 0};
    if (is_receiving) {
        while (ioctl(ends[0], FIONREAD, &unread) == 0 && unread > 0) usleep(100);
    } else {
        CHECK(poll(&sent, 1, -1) == 1);
    }
    CHECK(setsockopt(ends[1], SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once) == 0 && close(ends[1]) == 0);
    return NULL;
}

static void *be_reset(void *argument) {
    enum { SIZE = 1 << 26 };
    struct script *script = argument;
    int ends[3] = {0, 0, script->seed % 2}, is_receiving = ends[2];
    char *buffer = calloc(SIZE, 1), *next = script->results;
    struct pollfd sent = {0, POLLIN, 0};
    pthread_t peer;
    connect_pair(script->type, ends);
    sent.fd = ends[0];
    /* A Unix socket is reset only if it is closed with bytes unread. */
    if (is_receiving) CHECK(write(ends[0], "x", 1) == 1 && write(ends[1], "abc", 3) == 3 && poll(&sent, 1, -1) == 1);
    CHECK(pthread_create(&peer, NULL, reset_later, ends) == 0);
    for (int call = 0; call < 3; call++) {
        long result = is_receiving ? CALL(recv, ends[0], buffer, SIZE, MSG_WAITALL) : CALL(send, ends[0], buffer, SIZE, 0);
        next += sprintf(next, "%d %d\n", (result > 0) + (result == SIZE), result < 0 ? errno : 0);
    }
    CHECK(pthread_join(peer, NULL) == 0 && close(ends[0]) == 0);
    free(buffer);
    return NULL;
}

CASE(an_error_after_some_progress_is_left_for_the_next_call) {
    init_one_core();
    for (unsigned seed = 0; seed < 40; seed++) compare(be_reset, (struct script){.seed = seed, .type = TCP});
    compare(be_reset, (struct script){.seed = 1, .type = SOCK_STREAM});
}

static void *accept_with_flags(void *argument) {
    struct script *script = argument;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    socklen_t size = sizeof address;
    char *next = script->results;
    int listener = socket(AF_UNIX, SOCK_STREAM, 0), flags[] = {0, SOCK_NONBLOCK, SOCK_CLOEXEC, 1, 0, 0};
    CHECK(bind(listener, (void *)&address, sizeof address.sun_family) == 0 && listen(listener, 8) == 0);
    CHECK(getsockname(listener, (void *)&address, &size) == 0);
    set_timeouts(listener, 1000);
    for (int at = 0; at < 4; at++) CHECK(connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&address, size) == 0);
    for (int at = 0; at < 6; at++) {
        int fd = CALL(accept4, listener, (void *)&address, &size, flags[at]), error = fd < 0 ? errno : 0;
        next += sprintf(next, "%d %u %x %x\n", error, size, fcntl(fd, F_GETFL), fcntl(fd, F_GETFD));
    }
    return NULL;
}

CASE(accept4_gives_the_kernels_results) {
    init_one_core();
    compare(accept_with_flags, (struct script){0});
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

static void *send_in_two_parts(void *fd) {
    CHECK(write(*(int *)fd, "abc", 3) == 3);
    usleep(5000);
    CHECK(write(*(int *)fd, "defghijk", 8) == 8);
    return NULL;
}

static void *receive_above_a_low_water_mark(void *argument) {
    struct script *script = argument;
    int ends[2], least = 8;
    char buffer[32] = "";
    pthread_t peer;
    connect_pair(script->type, ends);
    CHECK(setsockopt(ends[0], SOL_SOCKET, SO_RCVLOWAT, &least, sizeof least) == 0);
    CHECK(pthread_create(&peer, NULL, send_in_two_parts, ends + 1) == 0);
    usleep(1000);
    long count = script->seed ? CALL(recv, ends[0], buffer, 31, 0) : CALL(read, ends[0], buffer, 31);
    sprintf(script->results, "%ld %s", count, buffer);
    CHECK(pthread_join(peer, NULL) == 0 && close(ends[0]) == 0 && close(ends[1]) == 0);
    return NULL;
}

CASE(a_receive_waits_for_the_low_water_mark) {
    init_one_core();
    for (unsigned seed = 0; seed < 4; seed++)
        compare(receive_above_a_low_water_mark, (struct script){.seed = seed / 2, .type = types[seed % 2]});
}

/* Descriptors that are closed behind the library's back, or while they are in use. */
#include "sockets.h"

#include <fcntl.h>
#include <sys/eventfd.h>

static int ends[2];

static void *write_later(void *unused) {
    arachne_sleep(MILLISECOND);
    CHECK(write(ends[1], &(uint64_t){1}, 8) == 8);
    return unused;
}

static void wait_in_some_way(int way) {
    uint64_t value;
    struct pollfd fd = {ends[0], POLLIN, 0};
    arachne_thread_id writer = start(write_later, NULL);
    if (way % 2 == 0) CHECK(arachne_poll(&fd, 1, -1) == 1);
    CHECK(arachne_read(ends[0], &value, 8) == 8 && finish(writer) == NULL);
}

static void *reuse_a_number(void *unused) {
    for (int round = 0; round < 24; round++) {
        switch (round / 2 % 3) {
        case 0: connect_pair(SOCK_STREAM, ends); break;
        case 1: CHECK(pipe2(ends, O_NONBLOCK) == 0); break;
        default: ends[0] = eventfd(0, EFD_NONBLOCK), ends[1] = dup(ends[0]);
        }
        wait_in_some_way(round);
        /* A duplicate keeps the old file in the epoll set. */
        if (round >= 12) CHECK(fcntl(ends[0], F_DUPFD, 100) > 0);
        CHECK(close(ends[0]) == 0 && close(ends[1]) == 0);
    }
    return unused;
}

CASE(a_wait_works_after_a_plain_close_of_its_number) {
    init_one_core();
    finish(start(reuse_a_number, NULL));
}

static void *bring_a_file_back(void *unused) {
    connect_pair(SOCK_STREAM, ends);
    wait_in_some_way(0);
    int saved = dup(ends[0]);
    CHECK(dup2(STDERR_FILENO, ends[0]) == ends[0] && arachne_close(ends[0]) == 0 && dup2(saved, ends[0]) == ends[0]);
    wait_in_some_way(1);
    return unused;
}

CASE(a_file_may_return_to_its_old_number) {
    init_one_core();
    finish(start(bring_a_file_back, NULL));
}

static int has_returned;

static void *read_until_closed(void *unused) {
    FAILS(arachne_read(ends[0], &(char){0}, 1), EBADF);
    has_returned = 1;
    return unused;
}

static void *close_with_bytes_unsent(void *unused) {
    static char bytes[1 << 16];
    struct linger patient = {1, 100};
    connect_pair(TCP, ends);
    CHECK(setsockopt(ends[0], SOL_SOCKET, SO_LINGER, &patient, sizeof patient) == 0);
    while (send(ends[0], bytes, sizeof bytes, MSG_DONTWAIT) > 0) {}
    arachne_thread_id reader = start(read_until_closed, NULL);
    arachne_sleep(MILLISECOND);
    CHECK(arachne_close(ends[0]) == 0);
    arachne_sleep(20 * MILLISECOND);
    CHECK(!has_returned);
    while (arachne_read(ends[1], bytes, sizeof bytes) > 0) {}
    finish(reader);
    return unused;
}

CASE(the_last_user_of_a_closed_socket_lingers_as_in_the_kernel) {
    init_one_core();
    finish(start(close_with_bytes_unsent, NULL));
}

static void *receive_the_end(void *unused) {
    CHECK(arachne_recv(ends[0], &(char){0}, 1, 0) == 0);
    return unused;
}

CASE(shutting_a_datagram_socket_down_ends_its_wait) {
    init_one_core();
    for (int flags = 0; flags <= SOCK_NONBLOCK; flags += SOCK_NONBLOCK) {
        connect_pair(SOCK_DGRAM | flags, ends);
        arachne_thread_id reader = start(receive_the_end, NULL);
        usleep(2000);
        CHECK(shutdown(ends[0], SHUT_RD) == 0 && finish(reader) == NULL && finish(start(receive_the_end, NULL)) == NULL);
    }
}

static void *reuse_a_number_for_a_file(void *unused) {
    connect_pair(SOCK_STREAM, ends);
    wait_in_some_way(0);
    CHECK(dup2(open("/dev/null", O_RDONLY | O_NONBLOCK), ends[0]) == ends[0]);
    /* Some of these use up the turn, and so yield as if they had to wait. */
    for (int call = 0; call < 500; call++) CHECK(arachne_read(ends[0], &(char){0}, 1) == 0);
    struct pollfd fds[] = {{ends[0], 0, 0}, {open("/dev/null", O_RDONLY), POLLPRI, 0}};
    CHECK(arachne_poll(fds, 2, 2) == 0);
    return unused;
}

CASE(a_file_that_epoll_refuses_may_take_a_sockets_number) {
    init_one_core();
    finish(start(reuse_a_number_for_a_file, NULL));
}

static void *poll_a_file_that_took_a_sockets_number(void *unused) {
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    struct pollfd input = {ends[0], POLLIN, 0};
    CHECK(arachne_poll(&input, 1, 1) == 0);
    CHECK(dup2(fileno(tmpfile()), ends[0]) == ends[0]);
    CHECK(arachne_poll(&input, 1, -1) == 1 && input.revents == POLLIN);
    return unused;
}

CASE(a_poll_sees_a_file_that_epoll_refuses) {
    init_one_core();
    finish(start(poll_a_file_that_took_a_sockets_number, NULL));
}

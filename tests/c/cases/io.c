/* System calls that block only the thread. There is one core, so any that blocked it would hang. */
#include "sockets.h"

#include <fcntl.h>
#include <sys/wait.h>

enum { BULK = 4 << 20 };
static char sent[BULK], received[BULK];
static int ends[2];

static void on_one_core(arachne_routine routine) {
    for (int at = 0; at < BULK; at++) sent[at] = (char)(at * 31 + at / 251);
    init_one_core();
    finish(start(routine, NULL));
}

static void *connect_and_send(void *address) {
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(arachne_connect(fd, address, sizeof(struct sockaddr_in)) == 0);
    CHECK((fcntl(fd, F_GETFL) & O_NONBLOCK) == 0);
    CHECK(arachne_send(fd, sent, BULK, 0) == BULK && arachne_close(fd) == 0);
    return NULL;
}

static void *use_tcp(void *unused) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), early = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(listener, (void *)&address, size) == 0 && getsockname(listener, (void *)&address, &size) == 0);
    FAILS(arachne_connect(early, (void *)&address, size), ECONNREFUSED);
    CHECK(arachne_close(early) == 0 && listen(listener, 8) == 0);
    for (int round = 0; round < 3; round++) {
        arachne_thread_id client = start(connect_and_send, &address);
        int fd = arachne_accept(listener, NULL, NULL);
        CHECK(arachne_recv(fd, received, BULK, MSG_WAITALL) == BULK && memcmp(sent, received, BULK) == 0);
        CHECK(arachne_read(fd, received, 1) == 0 && finish(client) == NULL);
        while (arachne_write(fd, "x", 1) == 1) {}
        FAILS(arachne_write(fd, "x", 1), EPIPE);
        CHECK(close(fd) == 0);
    }
    return unused;
}

CASE(tcp_carries_everything_and_raises_no_signal) { on_one_core(use_tcp); }

static void *write_all(void *unused) {
    CHECK(arachne_write(ends[1], sent, BULK) == BULK && arachne_close(ends[1]) == 0);
    return unused;
}

static void *use_pipes(void *unused) {
    for (int flags = 0; flags <= O_NONBLOCK; flags += O_NONBLOCK) {
        ssize_t done = 0, count;
        CHECK(pipe2(ends, flags) == 0);
        arachne_thread_id writer = start(write_all, NULL);
        while ((count = arachne_read(ends[0], received + done, BULK - done)) > 0) done += count;
        CHECK(done == BULK && memcmp(sent, received, BULK) == 0);
        CHECK(finish(writer) == NULL && arachne_close(ends[0]) == 0);
    }
    FAILS(arachne_read(-1, received, 1), EBADF);
    FAILS(arachne_read(ends[0], received, 1), EBADF);
    FAILS(arachne_close(ends[0]), EBADF);
    return unused;
}

CASE(pipes_work_with_and_without_the_flag) { on_one_core(use_pipes); }

static void *send_a_byte(void *unused) { return arachne_write(ends[1], "x", 1) == 1 ? unused : ends; }
static void *close_it(void *unused) { return arachne_close(ends[0]) == 0 ? unused : ends; }

static void *be_interrupted(void *unused) {
    struct timeval brief = {0, 2000}, never = {0, 0};
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    struct pollfd fds[] = {{-1, POLLIN, 0}, {ends[0], POLLIN, 0}, {ends[1], POLLIN | POLLPRI, 0}};
    FAILS(arachne_recv(ends[0], received, 1, MSG_DONTWAIT), EAGAIN);
    CHECK(setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &brief, sizeof brief) == 0);
    FAILS(arachne_read(ends[0], received, 1), EAGAIN);
    CHECK(setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &never, sizeof never) == 0);
    CHECK(arachne_poll(fds, 3, 2) == 0);

    arachne_thread_id helper = start(send_a_byte, NULL);
    CHECK(arachne_poll(fds, 3, -1) == 1 && fds[1].revents == POLLIN && fds[2].revents == 0);
    CHECK(arachne_read(ends[0], received, 9) == 1 && finish(helper) == NULL);

    helper = start(close_it, NULL);
    FAILS(arachne_read(ends[0], received, 1), EBADF);
    CHECK(finish(helper) == NULL && arachne_read(ends[1], received, 1) == 0);
    return unused;
}

CASE(timeouts_polls_and_closes_end_a_wait) { on_one_core(be_interrupted); }

static void *await_hang_up(void *unused) {
    struct pollfd fd = {ends[0], POLLRDHUP, 0};
    CHECK(arachne_poll(&fd, 1, -1) == 1 && (fd.revents & POLLRDHUP));
    return unused;
}

static void *read_beside_a_poll(void *unused) {
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    arachne_thread_id watcher = start(await_hang_up, NULL);
    for (int round = 0; round < 50; round++) {
        arachne_thread_id sender = start(send_a_byte, NULL);
        CHECK(arachne_read(ends[0], received, 1) == 1 && finish(sender) == NULL);
    }
    CHECK(arachne_close(ends[1]) == 0 && finish(watcher) == NULL);
    return unused;
}

CASE(a_poll_for_a_hang_up_hides_no_data_from_a_reader) { on_one_core(read_beside_a_poll); }

static void *await_urgent_data(void *unused) {
    struct pollfd fd = {ends[0], POLLPRI, 0};
    CHECK(arachne_poll(&fd, 1, -1) == 1 && fd.revents == POLLPRI);
    return unused;
}

CASE(a_poll_for_urgent_data_sleeps_until_it_comes) {
    arachne_worker_metrics worker;
    init_one_core();
    connect_pair(TCP, ends);
    CHECK(write(ends[1], "unread", 6) == 6);
    arachne_thread_id watcher = start(await_urgent_data, NULL);
    usleep(200000);
    CHECK(send(ends[1], "!", 1, MSG_OOB) == 1 && finish(watcher) == NULL);
    CHECK(arachne_get_worker_metrics(0, &worker, sizeof worker) == 0 && worker.turns <= 4);
}

static void *read_one(void *unused) {
    CHECK(arachne_read(ends[0], received, 1) == 1);
    return unused;
}

static void *close_in_a_child(void *unused) {
    int status;
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    arachne_thread_id reader = start(read_one, NULL);
    arachne_sleep(MILLISECOND);
    if (fork() == 0) _exit(arachne_close(ends[0]) != 0 || fcntl(ends[0], F_GETFD) != -1);
    CHECK(wait(&status) > 0 && status == 0);
    CHECK(write(ends[1], "x", 1) == 1);
    finish(reader);
    return unused;
}

CASE(a_forked_childs_close_leaves_the_parents_wait_alone) { on_one_core(close_in_a_child); }

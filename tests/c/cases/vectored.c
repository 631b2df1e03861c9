/* The calls that take several buffers, an address or a file, when they have to wait. There is one core, so
 * any that blocked it would hang. */
#include "sockets.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/un.h>

enum { BULK = 8 << 20, PARTS = 1000 };
static char sent[BULK], received[BULK];
static struct iovec out[PARTS], in[PARTS];
static int ends[2];

/* The parts are of uneven sizes, and some are empty. */
static void divide(char *bytes, struct iovec *parts, unsigned seed) {
    for (size_t at = 0, done = 0; at < PARTS; done += parts[at++].iov_len) {
        size_t size = at == PARTS - 1 ? BULK - done : (size_t)(rand_r(&seed) % 5 * (rand_r(&seed) % 2000));
        parts[at] = (struct iovec){bytes + done, size};
    }
}

static void on_one_core(arachne_routine routine) {
    for (int at = 0; at < BULK; at++) sent[at] = (char)(at * 31 + at / 251);
    divide(sent, out, 1);
    divide(received, in, 2);
    init_one_core();
    finish(start(routine, NULL));
}

static void *send_by(void *way) {
    struct msghdr message = {.msg_iov = out, .msg_iovlen = PARTS};
    int file = memfd_create("bulk", 0);
    off_t offset = 0;
    CHECK(write(file, sent, BULK) == BULK && lseek(file, 0, SEEK_SET) == 0);
    switch ((intptr_t)way) {
    case 0: CHECK(arachne_writev(ends[1], out, PARTS) == BULK); break;
    case 1: CHECK(arachne_sendfile(ends[1], file, &offset, BULK + 1) == BULK && offset == BULK); break;
    case 2: CHECK(arachne_sendfile(ends[1], file, NULL, BULK) == BULK && lseek(file, 0, SEEK_CUR) == BULK); break;
    default: CHECK(arachne_sendmsg(ends[1], &message, 0) == BULK);
    }
    CHECK(close(file) == 0 && close(ends[1]) == 0);
    return NULL;
}

static void *carry_in_each_way(void *unused) {
    for (intptr_t way = 0; way < 8; way++) {
        struct msghdr message = {.msg_iov = in, .msg_iovlen = PARTS};
        memset(received, 0, BULK);
        connect_pair(way < 4 ? TCP : SOCK_STREAM, ends);
        arachne_thread_id sender = start(send_by, (void *)(way % 4));
        CHECK(arachne_recvmsg(ends[0], &message, MSG_WAITALL) == BULK && memcmp(sent, received, BULK) == 0);
        CHECK(finish(sender) == NULL && close(ends[0]) == 0);
    }
    for (intptr_t way = 0; way < 6; way++) {
        ssize_t done = 0, count;
        memset(received, 0, BULK);
        CHECK(pipe2(ends, way < 3 ? 0 : O_NONBLOCK) == 0);
        arachne_thread_id sender = start(send_by, (void *)(way % 3));
        while ((count = arachne_readv(ends[0], &(struct iovec){received + done, BULK - done}, 1)) > 0) done += count;
        CHECK(memcmp(sent, received, BULK) == 0 && finish(sender) == NULL && close(ends[0]) == 0);
    }
    FAILS(arachne_writev(ends[0], out, -1), EINVAL);
    FAILS(arachne_readv(ends[0], in, 1025), EINVAL);
    return unused;
}

CASE(each_call_carries_more_than_a_socket_or_pipe_holds) { on_one_core(carry_in_each_way); }

union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

static void *send_with_a_descriptor(void *unused) {
    union control control = {{.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    struct msghdr message = {.msg_iov = out, .msg_iovlen = PARTS, .msg_control = &control, .msg_controllen = sizeof control};
    memcpy(CMSG_DATA(&control.header), &(int){STDERR_FILENO}, sizeof(int));
    CHECK(arachne_sendmsg(ends[1], &message, 0) == BULK && close(ends[1]) == 0);
    return unused;
}

static void *count_descriptors(void *unused) {
    ssize_t done = 0, count;
    int descriptors = 0;
    connect_pair(SOCK_STREAM, ends);
    arachne_thread_id sender = start(send_with_a_descriptor, NULL);
    do {
        union control control;
        struct iovec rest = {received + done, BULK - done};
        struct msghdr message = {.msg_iov = &rest, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
        CHECK((count = arachne_recvmsg(ends[0], &message, MSG_WAITALL)) > 0);
        descriptors += message.msg_controllen > 0;
        CHECK(done > 0 || (descriptors == 1 && count < BULK));
    } while ((done += count) < BULK);
    CHECK(descriptors == 1 && memcmp(sent, received, BULK) == 0 && finish(sender) == NULL);
    return unused;
}

CASE(a_descriptor_is_passed_once_and_ends_a_receive) { on_one_core(count_descriptors); }

static struct sockaddr_un address = {.sun_family = AF_UNIX};
static socklen_t address_size = sizeof address;

static void *send_one_more(void *unused) {
    CHECK(arachne_sendto(socket(AF_UNIX, SOCK_DGRAM, 0), "!", 1, 0, (void *)&address, address_size) == 1);
    return unused;
}

static void *drain_a_full_queue(void *unused) {
    int server = socket(AF_UNIX, SOCK_DGRAM, 0), filler;
    CHECK(bind(server, (void *)&address, sizeof address.sun_family) == 0);
    CHECK(getsockname(server, (void *)&address, &address_size) == 0);
    /* A sender's own buffer can fill first, so stop only when a new one can send nothing. */
    do filler = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0);
    while (sendto(filler, "x", 1, 0, (void *)&address, address_size) == 1 && close(filler) == 0);
    arachne_thread_id sender = start(send_one_more, NULL);
    arachne_sleep(MILLISECOND);
    do CHECK(arachne_recvfrom(server, received, 1, 0, NULL, NULL) == 1);
    while (received[0] != '!');
    finish(sender);
    return unused;
}

CASE(a_datagram_waits_for_room_in_an_unconnected_peer) { on_one_core(drain_a_full_queue); }

/* A server with a thread for each connection, written as it would be for pthreads. */
#include "common.h"

static void *converse(void *argument) {
    int fd = (int)(intptr_t)argument;
    struct input input = {0};
    while (serve(fd, &input, 0)) {}
    arachne_close(fd);
    return NULL;
}

static void *accept_all(void *listener) {
    arachne_attr_t detached;
    arachne_attr_init(&detached);
    arachne_attr_setdetachstate(&detached, 1);
    for (;;) {
        arachne_thread_id id;
        int fd = arachne_accept(*(int *)listener, NULL, NULL);
        if (fd < 0) {
            perror("accept");
        } else if (arachne_thread_spawn(&id, &detached, converse, (void *)(intptr_t)fd) != 0) {
            arachne_close(fd);
        }
    }
    return NULL;
}

int main(int argc, const char **argv) {
    int listener = start_listening(argc, argv);
    arachne_thread_id id;
    if (arachne_thread_create(&id, accept_all, &listener) != 0) die("arachne_thread_create");
    arachne_wait_termination();
    return 0;
}

/* A libevent server whose pool of pthreads has become a thread for each request.
 *
 * The event loop only notices that a connection is readable. Its event does not persist, so one thread at a
 * time has the connection, and that thread adds the event again when it is done.
 */
#include "common.h"

#include <event2/event.h>
#include <event2/listener.h>
#include <event2/thread.h>

struct connection {
    struct event *readable;
    struct input input;
};

static void *handle_request(void *argument) {
    struct connection *connection = argument;
    int fd = event_get_fd(connection->readable);
    if (!serve(fd, &connection->input, MSG_DONTWAIT) || event_add(connection->readable, NULL) != 0) {
        event_free(connection->readable);
        arachne_close(fd);
        free(connection);
    }
    return NULL;
}

static void on_readable(evutil_socket_t fd, short what, void *connection) {
    (void)fd, (void)what;
    arachne_thread_id id;
    /* A full core pushes back: the loop does the work itself, and so reads no more meanwhile. */
    if (arachne_thread_create(&id, handle_request, connection) != 0) handle_request(connection);
}

static void on_accept(struct evconnlistener *listener, evutil_socket_t fd, struct sockaddr *peer, int size,
                      void *base) {
    (void)listener, (void)peer, (void)size;
    struct connection *connection = calloc(1, sizeof *connection);
    if (connection == NULL) die("calloc");
    connection->readable = event_new(base, fd, EV_READ, on_readable, connection);
    if (connection->readable == NULL || event_add(connection->readable, NULL) != 0) die("event_add");
}

static void on_accept_error(struct evconnlistener *listener, void *base) {
    (void)listener, (void)base;
    perror("accept");
    arachne_sleep(10000000);
}

static void on_stop(evutil_socket_t number, short what, void *base) {
    (void)number, (void)what;
    event_base_loopbreak(base);
}

static void *run_loop(void *base) {
    event_base_dispatch(base);
    arachne_shutdown();
    return NULL;
}

int main(int argc, const char **argv) {
    int fd = start_listening(argc, argv);
    if (evthread_use_pthreads() != 0 || evutil_make_socket_nonblocking(fd) != 0) die("libevent");
    struct event_base *base = event_base_new();
    struct evconnlistener *listener = base ? evconnlistener_new(base, on_accept, base, 0, 0, fd) : NULL;
    if (listener == NULL) die("libevent");
    evconnlistener_set_error_cb(listener, on_accept_error);
    event_add(evsignal_new(base, SIGINT, on_stop, base), NULL);
    event_add(evsignal_new(base, SIGTERM, on_stop, base), NULL);

    /* The loop blocks in the kernel, so it needs a core to itself. */
    arachne_thread_id id;
    if (arachne_thread_create_with_class(&id, run_loop, base, ARACHNE_CLASS_EXCLUSIVE) != 0) die("event loop");
    arachne_wait_termination();
    return 0;
}

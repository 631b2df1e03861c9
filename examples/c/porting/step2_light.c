/* After the second step. A request is a light thread, so nothing in it may block in the kernel. The
 * pthread mutexes can stay, since none is held across a call that blocks. */
#include "lookup.h"

#include <arachne.h>

static void look_up(struct connection *connection) {
    if (!ask_cache(connection)) arachne_run_blocking(ask_redis, connection);
}

static void *handle_request(void *connection) {
    serve(connection, look_up, arachne_write);
    return NULL;
}

static void start_thread(struct connection *connection) {
    arachne_thread_id thread;
    /* A full core pushes back: the loop does the work itself, and so reads no more meanwhile. */
    if (arachne_thread_create(&thread, handle_request, connection) != 0) handle_request(connection);
}

int main(int argc, const char **argv) {
    if (arachne_init(&argc, argv) != 0) die("arachne_init");
    run_server(argc, argv, start_thread);
}

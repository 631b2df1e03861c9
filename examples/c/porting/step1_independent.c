/* After the first step. Run it with --independentThreads. Only the calls that make threads have changed. */
#include "lookup.h"

#include <arachne.h>

static void look_up(struct connection *connection) {
    if (!ask_cache(connection)) ask_redis(connection);
}

static void *handle_request(void *connection) {
    serve(connection, look_up, write);
    return NULL;
}

static void start_thread(struct connection *connection) {
    arachne_thread_id thread;
    if ((errno = arachne_thread_spawn(&thread, NULL, handle_request, connection)) != 0) die("thread");
    arachne_thread_detach(&thread);
}

int main(int argc, const char **argv) {
    if (arachne_init(&argc, argv) != 0) die("arachne_init");
    run_server(argc, argv, start_thread);
}

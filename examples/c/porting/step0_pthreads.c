/* The server before porting: a pthread for each request. */
#include "lookup.h"

static void look_up(struct connection *connection) {
    if (!ask_cache(connection)) ask_redis(connection);
}

static void *handle_request(void *connection) {
    /* glibc can crash if another thread detaches this one just as it ends. */
    pthread_detach(pthread_self());
    serve(connection, look_up, write);
    return NULL;
}

static void start_thread(struct connection *connection) {
    pthread_t thread;
    if ((errno = pthread_create(&thread, NULL, handle_request, connection)) != 0) die("thread");
}

int main(int argc, const char **argv) {
    run_server(argc, argv, start_thread);
}

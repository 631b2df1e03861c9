/* The C side of the benchmark. */
#include "sampler.h"

#include <pthread.h>

static void *nothing(void *unused) { return unused; }

static void *await_signals(void *unused) {
    while (!is_stopped()) {
        arachne_thread_block();
        arrive(NULL);
    }
    return unused;
}

static void *measure(void *kind) {
    arachne_thread_id id;
    if (strcmp(kind, "create") == 0) {
        HAND_OFFS(arachne_thread_create(&id, arrive, NULL));
    } else if (strcmp(kind, "signal") == 0) {
        set_stopped(0);
        id = start_on(1, await_signals, NULL);
        HAND_OFFS(arachne_thread_signal(&id));
        set_stopped(1);
        arachne_thread_signal(&id);
        arachne_thread_join(&id);
    } else if (strcmp(kind, "yield") == 0) {
        measure_yields();
    } else if (strcmp(kind, "pthreads") == 0) {
        pthread_t thread;
        LAPS(10, pthread_create(&thread, NULL, nothing, NULL) || pthread_join(thread, NULL));
    } else {
        LAPS(200, arachne_thread_spawn(&id, NULL, nothing, NULL) || arachne_thread_join_result(&id, NULL));
    }
    return NULL;
}

int main(int argc, const char **argv) { return arachne_init(&argc, argv) != 0 || answer_requests(measure); }

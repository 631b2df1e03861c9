/* A program for the original has a slot for each core, and so may see no more kernel threads than that. */
#include "check.h"

#include <pthread.h>
#include <stdatomic.h>

static _Thread_local int is_counted;
static atomic_int kernel_threads, highest_id;
static int ends[2];

static void *note(void *argument) {
    if (!is_counted++) kernel_threads++;
    if (arachne_thread_getid() > highest_id) highest_id = arachne_thread_getid();
    return argument;
}

/* Returns false on a machine with one CPU. */
static int init_two_cores(const char *least) {
    arachne_metrics metrics;
    arachne_set_errorstream(NULL);
    CHECK(init_with("--minNumCores", least, "--maxNumCores=2", NULL) == 0 && pipe(ends) == 0);
    CHECK(arachne_get_metrics(&metrics, sizeof metrics) == 0);
    return metrics.max_cores == 2;
}

static int start_on(int core, arachne_thread_id *id, arachne_routine routine) {
    arachne_attr_t attr;
    CHECK(arachne_attr_init(&attr) == 0 && arachne_attr_setcore(&attr, core) == 0);
    return arachne_thread_spawn(id, &attr, routine, NULL);
}

static void *block_in_the_kernel(void *unused) {
    char byte;
    CHECK(read(ends[0], &byte, 1) == 1);
    return note(unused);
}

static void *run_jobs_beside_an_exclusive_thread(void *unused) {
    arachne_thread_id exclusive;
    CHECK(arachne_thread_create_with_class(&exclusive, block_in_the_kernel, NULL, ARACHNE_CLASS_EXCLUSIVE) == 0);
    for (int job = 0; job < 10; job++) finish(start(note, NULL));
    CHECK(write(ends[1], "x", 1) == 1);
    arachne_thread_join(&exclusive);
    return unused;
}

CASE(an_exclusive_thread_borrows_a_worker_that_has_run_others) {
    if (!init_two_cores("2")) return;
    for (int round = 0; round < 20; round++) {
        for (int core = 0; core < 2; core++) {
            arachne_thread_id id;
            CHECK(start_on(core, &id, note) == 0 && finish(id) == NULL);
        }
        run_jobs_beside_an_exclusive_thread(NULL);
        finish(start(run_jobs_beside_an_exclusive_thread, NULL));
    }
    CHECK(kernel_threads == 2 && highest_id == 1);
}

CASE(cores_that_come_and_go_add_no_kernel_thread) {
    arachne_metrics metrics;
    if (!init_two_cores("0")) return;
    for (int round = 0; round < 5; round++) {
        run_jobs_beside_an_exclusive_thread(NULL);
        do usleep(1000);
        while (arachne_get_metrics(&metrics, sizeof metrics) == 0 && metrics.cores > 0);
    }
    CHECK(metrics.cores_released >= 5 && kernel_threads <= 2 && highest_id <= 1);
}

static arachne_sem_t started, released;

static void *stay(void *unused) {
    CHECK(arachne_sem_post(&started) == 0 && arachne_sem_wait(&released) == 0);
    return unused;
}

CASE(a_worker_with_a_started_thread_is_not_borrowed) {
    arachne_thread_id staying[2], exclusive;
    if (!init_two_cores("2")) return;
    for (int core = 0; core < 2; core++) {
        CHECK(start_on(core, &staying[core], stay) == 0 && arachne_sem_wait(&started) == 0);
    }
    CHECK(arachne_thread_create_with_class(&exclusive, block_in_the_kernel, NULL, ARACHNE_CLASS_EXCLUSIVE) == 0);
    CHECK(arachne_sem_post(&released) == 0 && arachne_sem_post(&released) == 0);
    CHECK(finish(staying[0]) == NULL && finish(staying[1]) == NULL && write(ends[1], "x", 1) == 1);
    arachne_thread_join(&exclusive);
    CHECK(highest_id == 2);
}

static atomic_int is_over;
static atomic_long jobs_done;

static void *nap(void *unused) {
    arachne_sleep(1000);
    return unused;
}

static void *send_jobs_by_name(void *unused) {
    for (int core = 0; !is_over; core = !core) {
        arachne_thread_id id;
        if (start_on(core, &id, nap) == 0) finish(id), jobs_done++;
    }
    return unused;
}

CASE(no_thread_is_left_behind_an_exclusive_one) {
    pthread_t sender;
    if (!init_two_cores("2")) return;
    CHECK(pthread_create(&sender, NULL, send_jobs_by_name, NULL) == 0);
    for (int round = 0; round < 200; round++) {
        arachne_thread_id id;
        CHECK(arachne_thread_create_with_class(&id, block_in_the_kernel, NULL, ARACHNE_CLASS_EXCLUSIVE) == 0);
        for (long before = jobs_done; jobs_done < before + 2;) usleep(10);
        CHECK(write(ends[1], "x", 1) == 1);
        arachne_thread_join(&id);
    }
    is_over = 1;
    CHECK(pthread_join(sender, NULL) == 0);
}

/* The harness runs a daemon at ARACHNE_SOCKET for this one. The main thread is also a rival program. */
CASE(the_arbiter_may_take_cores_and_add_no_kernel_thread) {
    arachne_thread_id exclusive;
    arachne_metrics metrics;
    CHECK(init_with("--enableArbiter=1", "--minNumCores=2", "--maxNumCores=2", NULL) == 0 && pipe(ends) == 0);
    CHECK(arachne_get_metrics(&metrics, sizeof metrics) == 0 && metrics.has_arbiter);
    CHECK(arachne_thread_create_with_class(&exclusive, block_in_the_kernel, NULL, ARACHNE_CLASS_EXCLUSIVE) == 0);
    arachne_arbiter *arbiter = arachne_arbiter_connect(NULL, 0);
    arachne_arbiter_thread *rival = arachne_arbiter_enroll(arbiter);
    for (int round = 0; round < 20; round++) {
        CHECK(arachne_arbiter_request(arbiter, round % 2, 0) == 0);
        CHECK(round % 2 ? arachne_arbiter_wait(rival, -1) >= 0 : arachne_arbiter_release(rival) == 0);
        for (int job = 0; job < 10; job++) finish(start(note, NULL));
    }
    CHECK(write(ends[1], "x", 1) == 1);
    arachne_thread_join(&exclusive);
    arachne_arbiter_leave(rival);
    arachne_arbiter_disconnect(arbiter);
    CHECK(kernel_threads == 2 && highest_id == 1);
}

static void *start_and_stop_traces(void *unused) {
    while (!is_over) arachne_trace_stop(arachne_trace_start());
    return unused;
}

CASE(a_trace_does_not_hold_up_an_exclusive_thread) {
    pthread_t tracer;
    if (!init_two_cores("2")) return;
    CHECK(pthread_create(&tracer, NULL, start_and_stop_traces, NULL) == 0);
    for (int round = 0; round < 300; round++) {
        arachne_thread_id id;
        CHECK(arachne_thread_create_with_class(&id, note, NULL, ARACHNE_CLASS_EXCLUSIVE) == 0);
        arachne_thread_join(&id);
    }
    is_over = 1;
    CHECK(pthread_join(tracer, NULL) == 0);
}

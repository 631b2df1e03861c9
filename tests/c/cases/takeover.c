/* Takeover, independent threads and checkpoints. */
#include "check.h"

#include <pthread.h>
#include <stdatomic.h>

static int pipe_ends[2];
static atomic_int is_released;

__attribute__((noinline)) static void *read_the_pipe(void *argument) {
    char byte;
    CHECK(read(pipe_ends[0], &byte, 1) == 1);
    return argument;
}

static void *compute(void *argument) {
    while (!is_released) {}
    return argument;
}

static void *release(void *argument) {
    is_released = 1;
    CHECK(write(pipe_ends[1], "", 1) == 1);
    return argument;
}

static uint64_t takeovers(void) {
    arachne_metrics metrics;
    CHECK(arachne_get_metrics(&metrics, sizeof metrics) == 0);
    return metrics.takeovers;
}

CASE(takeover_is_off_unless_it_is_asked_for) {
    CHECK(pipe(pipe_ends) == 0 && init_with("--maxNumCores", "2", NULL) == 0);
    arachne_thread_id threads[4];
    for (int at = 0; at < 4; at++) threads[at] = start(read_the_pipe, NULL);
    usleep(30000);
    CHECK(takeovers() == 0 && write(pipe_ends[1], "four", 4) == 4);
    for (int at = 0; at < 4; at++) finish(threads[at]);
}

CASE(a_spare_takes_over_and_the_log_names_the_routine) {
    int log[2];
    CHECK(pipe(log) == 0 && pipe(pipe_ends) == 0 && dup2(log[1], STDERR_FILENO) >= 0);
    CHECK(init_with("--maxNumCores", "1", "--takeoverAfter", "50000", NULL) == 0);
    arachne_thread_id reader = start(read_the_pipe, NULL), computer = start(compute, NULL);
    finish(start(release, NULL));
    finish(reader);
    finish(computer);
    char line[1000];
    FILE *lines = fdopen(log[0], "r");
    do CHECK(fgets(line, sizeof line, lines));
    while (!strstr(line, "took over"));
    CHECK(strstr(line, "read_the_pipe") && takeovers() >= 1);
}

static __thread void *own;
static pthread_mutex_t recursive = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static int holders;

static void *behave_like_a_pthread(void *number) {
    pthread_t self = pthread_self();
    own = number;
    CHECK(pthread_mutex_lock(&recursive) == 0 && ++holders == 1);
    arachne_sleep(MILLISECOND);
    CHECK(pthread_mutex_lock(&recursive) == 0 && --holders == 0);
    CHECK(pthread_mutex_unlock(&recursive) == 0 && pthread_mutex_unlock(&recursive) == 0);
    errno = (int)(intptr_t)number;
    arachne_thread_yield();
    CHECK(errno == (int)(intptr_t)number && own == number && pthread_equal(self, pthread_self()));
    return NULL;
}

static void run_like_pthreads(const arachne_attr_t *attr) {
    arachne_thread_id threads[8];
    for (intptr_t at = 0; at < 8; at++) {
        CHECK(arachne_thread_spawn(&threads[at], attr, behave_like_a_pthread, (void *)(900 + at)) == 0);
    }
    for (int at = 0; at < 8; at++) finish(threads[at]);
}

CASE(an_independent_thread_behaves_like_a_pthread) {
    init_one_core();
    arachne_attr_t attr;
    CHECK(arachne_attr_init(&attr) == 0 && arachne_attr_setindependent(&attr, 1) == 0);
    run_like_pthreads(&attr);
}

CASE(an_option_makes_every_thread_independent) {
    CHECK(init_with("--independentThreads", NULL) == 0);
    run_like_pthreads(NULL);
}

static void *compute_with_checkpoints(void *argument) {
    while (!is_released) arachne_checkpoint();
    return argument;
}

CASE(a_checkpoint_lets_a_neighbour_run) {
    CHECK(pipe(pipe_ends) == 0);
    init_one_core();
    arachne_thread_id computer = start(compute_with_checkpoints, NULL);
    finish(start(release, NULL));
    finish(computer);
}

enum { CONNECTIONS = 400 };
static arachne_sem_t arrived;

static void *wait_in_the_kernel(void *fd) {
    CHECK(arachne_sem_post(&arrived) == 0 && read(*(int *)fd, &(char){0}, 1) == 0);
    return NULL;
}

CASE(hundreds_of_independent_threads_may_block_in_the_kernel) {
    int idle[2];
    arachne_thread_id threads[CONNECTIONS];
    CHECK(init_with("--independentThreads", NULL) == 0 && pipe(idle) == 0);
    for (int at = 0; at < CONNECTIONS; at++) threads[at] = start(wait_in_the_kernel, idle);
    for (int at = 0; at < CONNECTIONS; at++) CHECK(arachne_sem_wait(&arrived) == 0);
    CHECK(close(idle[1]) == 0);
    for (int at = 0; at < CONNECTIONS; at++) finish(threads[at]);
}

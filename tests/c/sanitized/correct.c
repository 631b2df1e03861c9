/* Correct programs, of which a sanitizer must say nothing. */
#include "../cases/check.h"

#include <setjmp.h>
#include <signal.h>

enum { THREADS = 4, ROUNDS = 300 };
static long total;

static arachne_thread_id start_on(int core, arachne_routine routine, void *argument) {
    arachne_attr_t attr;
    arachne_thread_id id;
    arachne_metrics metrics;
    CHECK(arachne_get_metrics(&metrics, sizeof metrics) == 0 && arachne_attr_init(&attr) == 0);
    CHECK(arachne_attr_setcore(&attr, core % (int)metrics.max_cores) == 0);
    CHECK(arachne_thread_spawn(&id, &attr, routine, argument) == 0);
    return id;
}

/* The harness sets OPTION, to try both kinds of thread. */
static void init(void) { CHECK(init_with("--minNumCores=2", "--maxNumCores=2", getenv("OPTION"), NULL) == 0); }

static void run_on_both_cores(arachne_routine routine) {
    arachne_thread_id threads[THREADS];
    total = 0;
    for (intptr_t at = 0; at < THREADS; at++) threads[at] = start_on((int)at, routine, (void *)at);
    for (int at = 0; at < THREADS; at++) finish(threads[at]);
}

/* Defines a case in which each thread runs the statements again and again, and each time they add one. */
#define COUNTING_CASE(name, set_up, ...)                                                           \
    static void *in_##name(void *number) {                                                         \
        for (int round = 0; round < ROUNDS; round++, arachne_thread_yield()) { __VA_ARGS__; }      \
        return number;                                                                             \
    }                                                                                              \
    CASE(name) {                                                                                   \
        init();                                                                                    \
        set_up;                                                                                    \
        run_on_both_cores(in_##name);                                                              \
        CHECK(total == THREADS * ROUNDS);                                                          \
    }

static arachne_mutex_t mutex;
static arachne_cond_t cond;
static arachne_rwlock_t rwlock;
static arachne_sem_t sem = ARACHNE_SEM_INITIALIZER(1);
static arachne_delegate *delegate;
static int ends[2];

static void *add_one(void *unused) { return total++, unused; }
static void *add_to(void *value, void *unused) { return ++*(long *)value, unused; }

COUNTING_CASE(a_mutex, , arachne_mutex_lock(&mutex), total++, arachne_mutex_unlock(&mutex))
COUNTING_CASE(a_semaphore, , arachne_sem_wait(&sem), total++, arachne_sem_post(&sem))
COUNTING_CASE(a_read_write_lock, , arachne_rwlock_wrlock(&rwlock), total++, arachne_rwlock_unlock(&rwlock),
              arachne_rwlock_rdlock(&rwlock); CHECK(total > 0); arachne_rwlock_unlock(&rwlock))
COUNTING_CASE(a_condition_variable, , arachne_mutex_lock(&mutex);
              while (total % THREADS != (intptr_t)number) arachne_cond_wait(&cond, &mutex);
              total++, arachne_cond_broadcast(&cond), arachne_mutex_unlock(&mutex))
COUNTING_CASE(a_create_and_a_join, , arachne_sem_wait(&sem), finish(start_on(round, add_one, NULL)),
              arachne_sem_post(&sem))
COUNTING_CASE(the_blocking_pool, , arachne_sem_wait(&sem), arachne_run_blocking(add_one, NULL), arachne_sem_post(&sem))
COUNTING_CASE(a_delegate, delegate = arachne_delegate_designated(0, &total),
              arachne_delegate_call(delegate, 0, add_to, NULL, NULL))
COUNTING_CASE(a_socket, CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 && write(ends[1], "x", 1) == 1), char token;
              CHECK(arachne_read(ends[0], &token, 1) == 1); total++; CHECK(arachne_write(ends[1], &token, 1) == 1))
COUNTING_CASE(a_pipe, CHECK(pipe(ends) == 0 && write(ends[1], "x", 1) == 1), char token;
              CHECK(arachne_read(ends[0], &token, 1) == 1); total++; CHECK(write(ends[1], &token, 1) == 1))

static void *sleep_in_the_kernel(void *unused) { return usleep(20000), unused; }

CASE(a_spare_that_has_retired_is_no_leak) {
    init();
    for (int at = 0; at < 8; at++) start(sleep_in_the_kernel, NULL);
    usleep(900000);
    exit(0);
}

static _Thread_local long *scratch;
static _Thread_local long on_this_worker;

static void *use_thread_locals(void *unused) {
    for (int round = 0; round < ROUNDS; round++, arachne_thread_yield()) {
        scratch = malloc(sizeof *scratch);
        *scratch = on_this_worker++;
        free(scratch);
        errno = 0;
    }
    return unused;
}

CASE(threads_share_their_workers_thread_locals) {
    init();
    for (int round = 0; round < 3; round++) run_on_both_cores(use_thread_locals);
}

__attribute__((noinline)) static void jump_from_deep(jmp_buf *target, int depth) {
    char frame[100];
    snprintf(frame, sizeof frame, "%d", depth);
    arachne_thread_yield();
    if (depth == 0) longjmp(*target, 1);
    if (depth > 0) jump_from_deep(target, depth - 1);
    CHECK(frame[0] == '-');
}

__attribute__((noinline)) static void fill_a_frame(void) {
    char frame[20000];
    snprintf(memset(frame, 0, sizeof frame), sizeof frame, "full");
    CHECK(frame[0] == 'f');
}

static void *jump(void *unused) {
    jmp_buf target;
    if (setjmp(target) == 0) jump_from_deep(&target, 20);
    fill_a_frame();
    return unused;
}

CASE(a_jump_leaves_the_stack_clean) {
    init();
    for (int round = 0; round < 20; round++) run_on_both_cores(jump);
}

static void *hold_memory(void *started) {
    char *volatile memory = malloc(100);
    arachne_sem_post(started);
    while (memory != NULL) arachne_thread_block();
    return NULL;
}

static void *leave(void *unused) { return exit(0), unused; }

CASE(a_blocked_threads_memory_is_no_leak_at_exit) {
    arachne_sem_t started = ARACHNE_SEM_INITIALIZER(0);
    init();
    for (int at = 0; at < 100; at++) start(hold_memory, &started), arachne_sem_wait(&started);
    finish(start(leave, NULL));
}

static void stop(int number) { (void)number, arachne_shutdown(); }

static void *count_and_stop(void *unused) {
    total = 7;
    arachne_sleep(20 * MILLISECOND);
    kill(getpid(), SIGTERM);
    return unused;
}

CASE(a_signal_handler_stops_the_runtime) {
    signal(SIGTERM, stop);
    init();
    start(count_and_stop, NULL);
    arachne_wait_termination();
    CHECK(total == 7);
}

static arachne_sem_t has_started, is_released;

static void *hold_while_blocked(void *argument) {
    void *volatile held = malloc(100);
    CHECK(arachne_sem_post(&has_started) == 0 && arachne_sem_wait(&is_released) == 0);
    free(held);
    return argument;
}

CASE(more_threads_than_would_have_live_donors) {
    static arachne_thread_id threads[1100];
    init();
    for (int at = 0; at < 1100; at++) threads[at] = start(hold_while_blocked, NULL);
    for (int at = 0; at < 1100; at++) CHECK(arachne_sem_wait(&has_started) == 0);
    for (int at = 0; at < 1100; at++) CHECK(arachne_sem_post(&is_released) == 0);
    for (int at = 0; at < 1100; at++) finish(threads[at]);
}

/* Cancellation, deadlines, priorities and overload. */
#include "check.h"

#include <sys/socket.h>

static arachne_mutex_t mutex = ARACHNE_MUTEX_INITIALIZER;
static arachne_cond_t never = ARACHNE_COND_INITIALIZER;
static int ends[2];

static void *fail_to_wait(void *argument) {
    char byte;
    CHECK(arachne_mutex_trylock(&mutex) == 0 && arachne_cond_wait(&never, &mutex) == ECANCELED);
    CHECK(arachne_mutex_trylock(&mutex) == EBUSY && arachne_mutex_unlock(&mutex) == 0);
    FAILS(arachne_read(ends[0], &byte, 1), ECANCELED);
    SETS(arachne_sleep(UINT64_MAX), ECANCELED);
    CHECK(write(ends[1], "!", 1) == 1);
    /* The call that ends a long turn yields, and so fails. It leaves the byte. */
    while (arachne_read(ends[0], &byte, 1) != 1) CHECK(errno == ECANCELED);
    return argument;
}

static void *sleep_a_little(void *argument) {
    SETS(arachne_sleep(MILLISECOND), 0);
    return argument;
}

static void *be_cancelled(void *argument) {
    fail_to_wait(NULL);
    CHECK(arachne_is_cancelled());
    return arachne_shield(sleep_a_little, argument);
}

CASE(a_cancelled_thread_is_not_unwound_and_its_waits_fail) {
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    init_one_core();
    for (int has_begun = 0; has_begun < 2; has_begun++) {
        arachne_thread_id thread = start(be_cancelled, ends);
        usleep(has_begun * 2000);
        CHECK(arachne_thread_cancel(&thread) == 0 && finish(thread) == ends);
        CHECK(arachne_thread_cancel(&thread) == ESRCH);
    }
}

static void *run_out_of_time(void *argument) {
    CHECK(arachne_time_left() == UINT64_MAX);
    CHECK(arachne_with_deadline(MILLISECOND, fail_to_wait, argument) == argument);
    return sleep_a_little(argument);
}

CASE(a_deadline_fails_the_waits_inside_it) {
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    init_one_core();
    CHECK(finish(start(run_out_of_time, ends)) == ends);
}

static void stop_reading(void *fd) { CHECK(shutdown(*(int *)fd, SHUT_RD) == 0); }

static void *read_in_the_kernel(void *fd) {
    char byte;
    CHECK(read(*(int *)fd, &byte, 1) == 0);
    return fd;
}

static void *read_with_hook(void *fd) { return arachne_on_cancel(stop_reading, read_in_the_kernel, fd); }

static void *sleep_under_a_mutex(void *argument) {
    SETS(arachne_sleep(UINT64_MAX), ECANCELED);
    CHECK(arachne_mutex_unlock(&mutex) == 0);
    return read_with_hook(argument);
}

static void *read_until_late(void *fd) {
    CHECK(arachne_with_deadline(2 * MILLISECOND, read_with_hook, fd) == fd);
    /* Past a deadline, even a free mutex may be refused. */
    CHECK(arachne_mutex_lock(&mutex) == 0);
    return arachne_with_deadline(0, sleep_under_a_mutex, (int *)fd + 1);
}

CASE(a_hook_passes_a_deadline_on_to_the_kernel) {
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    init_one_core();
    CHECK(finish(start(read_until_late, ends)) == ends + 1);
}

static void *finish_late(void *count) {
    arachne_sleep(UINT64_MAX);
    arachne_shield(sleep_a_little, NULL);
    ++*(int *)count;
    return count;
}

static void *count_slowly(void *count, void *argument) {
    usleep(2000);
    ++*(int *)count;
    return argument;
}

static int stage;

static void *lend_the_stack(void *argument) {
    int count = 0;
    CHECK(arachne_stage_run(stage, finish_late, &count, NULL) == 0 && count == 1);
    arachne_delegate *delegate = arachne_delegate_designated(0, &count);
    CHECK(arachne_delegate_finish(arachne_delegate_begin(delegate, 0, count_slowly, NULL), NULL) == 0);
    CHECK(count == 2 && arachne_delegate_send(delegate, 0, count_slowly, NULL) == 0);
    arachne_delegate_destroy(delegate);
    CHECK(count == 3);
    return argument;
}

CASE(a_cancelled_call_outlasts_the_work_that_uses_its_argument) {
    stage = arachne_stage_create("late");
    init_one_core();
    arachne_thread_id thread = start(lend_the_stack, ends);
    CHECK(arachne_thread_cancel(&thread) == 0 && finish(thread) == ends);
}

static char order[4];

static void *note(void *letter) {
    strcat(order, letter);
    return NULL;
}

static void *spawn_each_priority(void *argument) {
    const int priorities[] = {ARACHNE_PRIORITY_LOW, ARACHNE_PRIORITY_NORMAL, ARACHNE_PRIORITY_HIGH};
    char *letters[] = {"l", "n", "h"};
    arachne_thread_id threads[3];
    arachne_attr_t attr;
    CHECK(arachne_attr_init(&attr) == 0 && arachne_attr_setpriority(&attr, 99) == EINVAL);
    for (int at = 0; at < 3; at++) {
        CHECK(arachne_attr_setpriority(&attr, priorities[at]) == 0);
        CHECK(arachne_thread_spawn(&threads[at], &attr, note, letters[at]) == 0);
    }
    for (int at = 0; at < 3; at++) finish(threads[at]);
    return argument;
}

CASE(threads_run_by_priority) {
    init_one_core();
    finish(start(spawn_each_priority, NULL));
    CHECK(strcmp(order, "hnl") == 0);
}

static void *request(void *argument) {
    int verdict = arachne_admit();
    CHECK(verdict == 0 || verdict == EBUSY);
    if (verdict == 0) usleep(2000);
    return verdict ? argument : NULL;
}

CASE(a_standing_delay_is_shed) {
    CHECK(init_with("--maxNumCores", "1", "--shedAbove", "1000", NULL) == 0);
    arachne_thread_id threads[100];
    uint64_t refused = 0;
    for (int at = 0; at < 100; at++) threads[at] = start(request, ends);
    for (int at = 0; at < 100; at++) refused += finish(threads[at]) != NULL;
    arachne_metrics metrics;
    CHECK(arachne_get_metrics(&metrics, sizeof metrics) == 0);
    CHECK(refused > 0 && metrics.refusals == refused);
}

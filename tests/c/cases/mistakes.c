/* Each mistake gives an error, and a message that names its cause. */
#include "check.h"

#include <pthread.h>
#include <sched.h>

static char *text;
static size_t size, seen;

static void capture_messages(void) { arachne_set_errorstream(open_memstream(&text, &size)); }

static int has_said(const char *words) {
    size_t from = seen;
    seen = size;
    return size > from && strstr(text + from, words) != NULL;
}

#define REFUSES(call, code, words) CHECK((call) == (code) && has_said(words))
#define FAILS_SAYING(call, code, words) CHECK((call) == -1 && errno == (code) && has_said(words))

static void *same(void *argument) { return argument; }

CASE(null_pointers_are_refused) {
    arachne_thread_id id;
    init_one_core();
    capture_messages();
    FAILS_SAYING(arachne_thread_create(NULL, same, NULL), EINVAL, "id is NULL");
    FAILS_SAYING(arachne_thread_create(&id, NULL, NULL), EINVAL, "routine is NULL");
    FAILS_SAYING(arachne_thread_create_with_copy(&id, same, NULL, 0, -1), EINVAL, "arguments is NULL");
    FAILS_SAYING((arachne_thread_join(NULL), -1), EINVAL, "id is NULL");
    FAILS_SAYING((arachne_run_blocking(NULL, NULL), -1), EINVAL, "routine is NULL");
    FAILS_SAYING(arachne_thread_signal(NULL), EINVAL, "id is NULL");
    FAILS_SAYING(arachne_sem_post(NULL), EINVAL, "semaphore is NULL");
    FAILS_SAYING(arachne_get_metrics(NULL, 8), EINVAL, "metrics is NULL");
    FAILS_SAYING(arachne_plan_request(NULL, 1), EINVAL, "plan is NULL");
    FAILS_SAYING(arachne_arbiter_wait(NULL, 0), EINVAL, "thread is NULL");
    FAILS_SAYING(arachne_readv(0, NULL, 1), EFAULT, "buffers is NULL");
    FAILS_SAYING(arachne_sendmsg(0, NULL, 0), EFAULT, "message is NULL");
    REFUSES(arachne_thread_join_result(NULL, NULL), EINVAL, "id is NULL");
    REFUSES(arachne_thread_detach(NULL), EINVAL, "id is NULL");
    REFUSES(arachne_attr_init(NULL), EINVAL, "attributes is NULL");
    REFUSES(arachne_key_create(NULL, NULL), EINVAL, "key is NULL");
    REFUSES(arachne_mutex_lock(NULL), EINVAL, "NULL");
    REFUSES(arachne_cond_wait(NULL, NULL), EINVAL, "NULL");
    REFUSES(arachne_rwlock_rdlock(NULL), EINVAL, "NULL");
}

CASE(values_out_of_range_are_named) {
    arachne_thread_id id;
    arachne_attr_t attr;
    arachne_mutex_t garbage;
    init_one_core();
    capture_messages();
    FAILS_SAYING(arachne_thread_create_with_class(&id, same, NULL, 300), EINVAL, "class 300");
    FAILS_SAYING(arachne_thread_create_with_class(&id, same, NULL, 9), EINVAL, "9");
    CHECK(arachne_attr_init(&attr) == 0 && arachne_attr_setcore(&attr, 500) == 0);
    REFUSES(arachne_thread_spawn(&id, &attr, same, NULL), EINVAL, "500");
    REFUSES(arachne_attr_setstacksize(&attr, 12), EINVAL, "12 bytes");
    REFUSES(arachne_mutex_lock(memset(&garbage, 0x55, sizeof garbage)), EINVAL, "not been initialised");
}

CASE(a_call_at_the_wrong_time_says_so) {
    arachne_thread_id id;
    capture_messages();
    FAILS_SAYING(arachne_thread_create(&id, same, NULL), ENXIO, "call arachne_init first");
    init_one_core();
    arachne_shutdown();
    REFUSES(arachne_thread_spawn(&id, NULL, same, NULL), ESHUTDOWN, "arachne_shutdown");
    FAILS_SAYING(arachne_init(NULL, NULL), EALREADY, "again");
}

static void *leave(void *result) { pthread_exit(result); }
static void leave_a_thread(void) { init_one_core(), finish(start(leave, NULL)); }

CASE(pthread_exit_aborts_and_says_why) { CHECK(strstr(report_of_abort(leave_a_thread), "pthread_exit")); }

CASE(a_repeated_mistake_does_not_flood_the_stream) {
    capture_messages();
    for (int at = 0; at < 1000; at++) CHECK(arachne_mutex_lock(NULL) == EINVAL);
    CHECK(has_said("will not be logged") && arachne_mutex_lock(NULL) == EINVAL && size == seen);
}

CASE(a_minimum_above_the_cpus_is_lowered) {
    arachne_metrics metrics;
    cpu_set_t cpus;
    capture_messages();
    CHECK(init_with("--minNumCores=1500", "--maxNumCores=1500", NULL) == 0 && has_said("lowered"));
    CHECK(arachne_get_metrics(&metrics, sizeof metrics) == 0 && sched_getaffinity(0, sizeof cpus, &cpus) == 0);
    CHECK(metrics.cores == metrics.min_cores && metrics.cores > 0 && metrics.cores <= (uint64_t)CPU_COUNT(&cpus));
    CHECK(strcmp(arachne_version(), ARACHNE_VERSION) == 0);
}

/* A policy written in C, metrics, and the arbiter's client. */
#include "check.h"

#include <sched.h>
#include <stdatomic.h>

enum { LOGGING = 8, LONER = 9 };
static atomic_int samples, tenants_left;

static int begin(void *result, arachne_plan *plan) {
    CHECK(arachne_plan_request(plan, arachne_plan_max_cores(plan)) == 0 && arachne_plan_requested(plan) == 1);
    CHECK(arachne_plan_share_on(plan, LOGGING, NULL, 0) == 0 && arachne_plan_dedicate(plan, LONER) == 0);
    FAILS(arachne_plan_core(plan, 0), EINVAL);
    FAILS(arachne_plan_dedicate(plan, 0), EINVAL);
    return *(int *)result;
}

static void gain(void *context, arachne_plan *plan, int core) {
    CHECK(context && arachne_plan_core_count(plan) == 1 && arachne_plan_core(plan, 0) == core);
    CHECK(arachne_plan_share_on(plan, LOGGING, &core, 1) == 0);
}

static void sample(void *context, arachne_plan *plan, const arachne_load *loads, size_t count) {
    CHECK(context && plan && loads[count - 1].core == -1);
    samples += loads[0].utilization > 0;
}

static void seat(void *context, arachne_plan *plan, uint64_t tenant) {
    int core = arachne_plan_core(plan, 0);
    CHECK(context && arachne_plan_class_of(plan, tenant) == LONER);
    FAILS(arachne_plan_seat_of(plan, tenant), ENOENT);
    CHECK(arachne_plan_seat(plan, tenant, core) == 0 && arachne_plan_core_use(plan, core) == ARACHNE_CORE_SEATED);
}

static void reopen(void *context, arachne_plan *plan, uint64_t tenant) {
    FAILS(arachne_plan_class_of(plan, tenant), EINVAL);
    CHECK(context && arachne_plan_set_core_use(plan, arachne_plan_core(plan, 0), ARACHNE_CORE_OPEN) == 0);
    tenants_left++;
}

static void *await_a_sample(void *unused) {
    while (samples == 0) arachne_thread_yield();
    CHECK(arachne_current_core() >= 0);
    return unused;
}

CASE(a_policy_in_c_places_its_own_classes) {
    int result = 7;
    arachne_thread_id id;
    arachne_worker_metrics worker;
    arachne_policy policy = {.context = &result, .start = begin, .core_added = gain, .sample = sample,
                             .tenant_arrived = seat, .tenant_left = reopen};
    arachne_set_errorstream(NULL);
    CHECK(arachne_set_policy(&policy, sizeof policy) == 0);
    FAILS(init_with("--maxNumCores", "1", NULL), EINVAL);
    result = 0;
    init_one_core();
    FAILS(arachne_set_policy(NULL, 0), EALREADY);
    FAILS(arachne_thread_create_with_class(&id, await_a_sample, NULL, ARACHNE_CLASS_EXCLUSIVE), EINVAL);
    for (int class = LOGGING; class <= LONER; class++) {
        CHECK(arachne_thread_create_with_class(&id, await_a_sample, NULL, class) == 0);
        arachne_thread_join(&id);
    }
    while (tenants_left == 0) usleep(100);

    CHECK(arachne_get_worker_metrics(0, &worker, sizeof worker) == 0 && worker.busy_ns > 0);
    FAILS(arachne_get_worker_metrics(2, &worker, sizeof worker), EINVAL);
    worker.busy_ns = 1;
    CHECK(arachne_get_worker_metrics(0, &worker, offsetof(arachne_worker_metrics, busy_ns)) == 0 && worker.busy_ns == 1);
}

/* The harness runs a daemon at ARACHNE_SOCKET for this one. */
CASE(the_arbiter_grants_and_recalls_a_pthreads_core) {
    arachne_set_errorstream(NULL);
    CHECK(arachne_arbiter_connect("/nonexistent", 0) == NULL && errno == ECONNREFUSED);
    arachne_arbiter *arbiter = arachne_arbiter_connect(NULL, 0);
    arachne_arbiter_thread *thread = arachne_arbiter_enroll(arbiter);
    CHECK(thread != NULL && arachne_arbiter_must_release(thread));
    FAILS(arachne_arbiter_wait(thread, 2), ETIMEDOUT);
    FAILS(arachne_arbiter_request(arbiter, 1, 8), EINVAL);
    CHECK(arachne_arbiter_request(arbiter, 1, 4) == 0);
    int cpu = arachne_arbiter_wait(thread, -1);
    CHECK(cpu == sched_getcpu() && !arachne_arbiter_must_release(thread));
    CHECK(arachne_arbiter_request(arbiter, 0, 4) == 0);
    while (!arachne_arbiter_must_release(thread)) usleep(100);
    CHECK(arachne_arbiter_release(thread) == 0);
    arachne_arbiter_disconnect(arbiter);
    arachne_arbiter_leave(thread);
}

/* Preemption of unchanged C. */
#include "check.h"

#include <fenv.h>
#include <pthread.h>
#include <signal.h>

static int is_preempted_enough(void) {
    struct arachne_metrics metrics;
    CHECK(arachne_get_metrics(&metrics, sizeof metrics) == 0);
    return metrics.preemptions >= 500;
}

/* Each thread is given its number. */
static void stress(arachne_routine routine) {
    CHECK(init_with("--independentThreads", "--preemptAfter", "50", "--maxNumCores=2", NULL) == 0);
    while (!is_preempted_enough()) {
        arachne_thread_id ids[6];
        for (long number = 0; number < 6; number++) ids[number] = start(routine, (void *)number);
        for (long number = 0; number < 6; number++) CHECK(finish(ids[number]) == (void *)number);
    }
}

CASE(preemption_refuses_bad_settings) {
    FAILS(init_with("--preemptAfter", "49", NULL), EINVAL);
    FAILS(init_with("--preemptAfter", "100", "--takeoverAfter", "0", NULL), EINVAL);
    CHECK(init_with("--PreemptAfter=0", "--takeoverAfter", "0", NULL) == 0);
}

typedef long long Vector __attribute__((vector_size(64)));

/* The compiler keeps the sums in the widest registers that the CPU has. */
#ifdef __x86_64__
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
static int sums_are_right(long long step) {
    enum { ROUNDS = 1 << 20 };
    Vector sums = {0}, steps = {1, 2, 3, 4, 5, 6, 7, 8};
    for (volatile int round = 0; round < ROUNDS; round = round + 1) sums += steps + step + (sums >> 62);
    for (int lane = 0; lane < 8; lane++)
        if (sums[lane] != (steps[lane] + step) * ROUNDS) return 0;
    return 1;
}

static void *use_registers(void *number) {
    const int modes[] = {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO}, mode = modes[(long)number % 3];
    CHECK(fegetround() == FE_TONEAREST && fesetround(mode) == 0);
    CHECK(sums_are_right((long)number) && fegetround() == mode);
    return number;
}

CASE(preemption_keeps_vector_registers_and_the_rounding_mode) {
    sigset_t all;
    CHECK(sigfillset(&all) == 0 && pthread_sigmask(SIG_BLOCK, &all, NULL) == 0);
    stress(use_registers);
}

static pthread_mutex_t locks[2] = {PTHREAD_MUTEX_INITIALIZER};
static pthread_rwlock_t rwlock = PTHREAD_RWLOCK_INITIALIZER;
static volatile long totals[3];

static void add_slowly(int at) {
    for (int step = 0; step < 2000; step++) totals[at] = totals[at] + 1;
}

static void *use_locks(void *number) {
    for (int round = 0; round < 200; round++) {
        for (int at = 0; at < 2; at++) {
            CHECK(pthread_mutex_lock(&locks[at]) == 0);
            add_slowly(at);
            CHECK(pthread_mutex_unlock(&locks[at]) == 0);
        }
        CHECK(pthread_rwlock_wrlock(&rwlock) == 0);
        add_slowly(2);
        CHECK(pthread_rwlock_unlock(&rwlock) == 0);
    }
    return number;
}

CASE(preemption_keeps_pthread_locks_with_their_owners) {
    pthread_mutexattr_t checks_owner;
    pthread_mutexattr_init(&checks_owner);
    pthread_mutexattr_settype(&checks_owner, PTHREAD_MUTEX_ERRORCHECK);
    pthread_mutex_init(&locks[1], &checks_owner);
    stress(use_locks);
    CHECK(totals[0] % (6 * 200 * 2000) == 0 && totals[1] == totals[0] && totals[2] == totals[0]);
}

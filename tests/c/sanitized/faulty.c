/* Programs with real faults. A case's name says which sanitizer must find it, and its report must name the
 * function `culprit`. */
#include "../cases/check.h"

#include <stdatomic.h>

static enum { RACE, RACE_OF_READERS, HEAP, STACK, FREED, LEAK } fault;
static arachne_rwlock_t rwlock;
static atomic_int arrived;
static volatile int shared, past_the_end = 8;

__attribute__((noinline)) static void *culprit(void *unused) {
    char local[8] = "", *volatile heap = malloc(8);
    /* A relaxed atomic orders nothing. */
    atomic_fetch_add_explicit(&arrived, 1, memory_order_relaxed);
    while (atomic_load_explicit(&arrived, memory_order_relaxed) < 2) arachne_thread_yield();
    if (fault == RACE_OF_READERS) arachne_rwlock_rdlock(&rwlock);
    if (fault == FREED) free(heap);
    arachne_sleep(MILLISECOND);
    for (int round = 0; round < 20 && fault <= RACE_OF_READERS; round++) shared++, arachne_sleep(MILLISECOND);
    if (fault == HEAP || fault == FREED) shared = heap[fault == HEAP ? past_the_end : 0];
    if (fault == STACK) shared = local[past_the_end];
    if (fault == RACE_OF_READERS) arachne_rwlock_unlock(&rwlock);
    if (fault != LEAK && fault != FREED) free(heap);
    return unused;
}

static void run_on_both_cores(void) {
    arachne_attr_t attr;
    arachne_thread_id threads[2];
    CHECK(init_with("--minNumCores=2", "--maxNumCores=2", getenv("OPTION"), NULL) == 0);
    for (int core = 0; core < 2; core++) {
        CHECK(arachne_attr_init(&attr) == 0 && arachne_attr_setcore(&attr, core) == 0);
        CHECK(arachne_thread_spawn(&threads[core], &attr, culprit, NULL) == 0);
    }
    for (int core = 0; core < 2; core++) finish(threads[core]);
}

CASE(thread_finds_a_race) { fault = RACE, run_on_both_cores(); }
CASE(thread_finds_a_write_under_a_read_lock) { fault = RACE_OF_READERS, run_on_both_cores(); }
CASE(address_finds_a_heap_overflow) { fault = HEAP, run_on_both_cores(); }
CASE(address_finds_a_stack_overflow) { fault = STACK, run_on_both_cores(); }
CASE(address_finds_a_use_after_free) { fault = FREED, run_on_both_cores(); }
CASE(address_finds_a_leak) { fault = LEAK, run_on_both_cores(); }

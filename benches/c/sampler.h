/* What the C and C++ sides of the benchmark share. For each line "KIND COUNT" that a side reads, it prints
 * a line of samples in nanoseconds. The methods are those of the Rust side. */
#include <arachne.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

static uint64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

#ifdef __x86_64__
#include <x86intrin.h>
static inline uint64_t ticks(void) { return _mm_lfence(), __rdtsc(); }
#else
#define ticks nanoseconds
#endif

static struct { alignas(128) uint64_t value; } arrived_at, stop;
static double per_tick, *samples;
static int count;

static void spin_for(uint64_t span) {
    for (uint64_t end = nanoseconds() + span; nanoseconds() < end;) {}
}

static inline void *arrive(void *unused) {
    __atomic_store_n(&arrived_at.value, ticks(), __ATOMIC_RELEASE);
    return unused;
}

#define HAND_OFFS(send) PREPARED_HAND_OFFS((void)0, send)
#define PREPARED_HAND_OFFS(prepare, send)                                                          \
    for (int at = -count / 10; at < count; at++) {                                                 \
        __atomic_store_n(&arrived_at.value, 0, __ATOMIC_RELAXED);                                  \
        spin_for(1000 + (uint64_t)rand() % 2000);                                                  \
        prepare;                                                                                   \
        uint64_t sent_at = ticks(), time;                                                          \
        if ((send) != 0) abort();                                                                  \
        while ((time = __atomic_load_n(&arrived_at.value, __ATOMIC_ACQUIRE)) == 0) {}              \
        samples[at < 0 ? 0 : at] = (double)(time - sent_at) * per_tick;                            \
    }

/* Each sample is the mean of a batch. */
#define LAPS(size, operation)                                                                      \
    for (int at = -1; at < count; at++) {                                                          \
        uint64_t start = ticks();                                                                  \
        for (int step = 0; step < (size); step++)                                                  \
            if (operation) abort();                                                                \
        samples[at < 0 ? 0 : at] = (double)(ticks() - start) * per_tick / (size);                  \
    }

static int is_stopped(void) { return __atomic_load_n(&stop.value, __ATOMIC_ACQUIRE) != 0; }
static void set_stopped(uint64_t value) { __atomic_store_n(&stop.value, value, __ATOMIC_RELEASE); }

static arachne_thread_id start_on(int core, arachne_routine routine, void *argument) {
    arachne_attr_t attr;
    arachne_thread_id id;
    if (arachne_attr_init(&attr) || arachne_attr_setcore(&attr, core) ||
        arachne_thread_spawn(&id, &attr, routine, argument))
        abort();
    return id;
}

static void *yield_until_stopped(void *unused) {
    while (!is_stopped()) arachne_thread_yield();
    return unused;
}

/* Two threads take turns, and each yield counts. */
static void measure_yields(void) {
    set_stopped(0);
    arachne_thread_id partner = start_on(0, yield_until_stopped, NULL);
    LAPS(500, (arachne_thread_yield(), 0));
    for (int at = 0; at < count; at++) samples[at] /= 2;
    set_stopped(1);
    arachne_thread_join(&partner);
}

/* `measure` is given each kind, on the first core, or on this pthread if the kind is "pthreads". */
static int answer_requests(arachne_routine measure) {
    uint64_t start = nanoseconds(), first = ticks();
    spin_for(20000000);
    per_tick = (double)(nanoseconds() - start) / (double)(ticks() - first);
    for (char kind[16]; scanf("%15s %d", kind, &count) == 2; free(samples)) {
        samples = (double *)calloc((size_t)count, sizeof *samples);
        if (strcmp(kind, "pthreads") == 0) {
            measure(kind);
        } else {
            arachne_thread_id id = start_on(0, measure, kind);
            arachne_thread_join(&id);
        }
        for (int at = 0; at < count; at++) printf("%.1f ", samples[at]);
        puts("");
        fflush(stdout);
    }
    return 0;
}

/* The C side of the benchmark. For each line "KIND COUNT" that it reads, it prints a line of samples in
 * nanoseconds. Its methods are those of the Rust side. */
#include <arachne.h>
#include <pthread.h>
#include <stdatomic.h>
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

static struct { _Alignas(128) atomic_ulong value; } arrived_at, stop;
static double per_tick, *samples;
static int count;

static void spin_for(uint64_t span) {
    for (uint64_t end = nanoseconds() + span; nanoseconds() < end;) {}
}

static inline void *arrive(void *unused) {
    atomic_store_explicit(&arrived_at.value, ticks(), memory_order_release);
    return unused;
}

#define HAND_OFFS(send)                                                                            \
    for (int at = -count / 10; at < count; at++) {                                                 \
        atomic_store_explicit(&arrived_at.value, 0, memory_order_relaxed);                         \
        spin_for(1000 + (uint64_t)rand() % 2000);                                                  \
        uint64_t sent_at = ticks(), time;                                                          \
        if ((send) != 0) abort();                                                                  \
        while ((time = atomic_load_explicit(&arrived_at.value, memory_order_acquire)) == 0) {}     \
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

static void *nothing(void *unused) { return unused; }

static void *await_signals(void *unused) {
    while (!atomic_load_explicit(&stop.value, memory_order_acquire)) {
        arachne_thread_block();
        arrive(NULL);
    }
    return unused;
}

static arachne_thread_id start_on(int core, arachne_routine routine, void *argument) {
    arachne_attr_t attr;
    arachne_thread_id id;
    if (arachne_attr_init(&attr) || arachne_attr_setcore(&attr, core) ||
        arachne_thread_spawn(&id, &attr, routine, argument))
        abort();
    return id;
}

static void *measure(void *kind) {
    arachne_thread_id id;
    if (strcmp(kind, "create") == 0) {
        HAND_OFFS(arachne_thread_create(&id, arrive, NULL));
    } else if (strcmp(kind, "signal") == 0) {
        stop.value = 0;
        id = start_on(1, await_signals, NULL);
        HAND_OFFS(arachne_thread_signal(&id));
        stop.value = 1;
        arachne_thread_signal(&id);
        arachne_thread_join(&id);
    } else {
        LAPS(200, arachne_thread_spawn(&id, NULL, nothing, NULL) || arachne_thread_join_result(&id, NULL));
    }
    return NULL;
}

int main(int argc, const char **argv) {
    if (arachne_init(&argc, argv) != 0) return 1;
    uint64_t start = nanoseconds(), first = ticks();
    spin_for(20000000);
    per_tick = (double)(nanoseconds() - start) / (double)(ticks() - first);
    for (char kind[16]; scanf("%15s %d", kind, &count) == 2; free(samples)) {
        samples = calloc((size_t)count, sizeof *samples);
        if (strcmp(kind, "pthreads") == 0) {
            pthread_t thread;
            LAPS(10, pthread_create(&thread, NULL, nothing, NULL) || pthread_join(thread, NULL));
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

/* The size of a stack, and its overflow. */
#include "check.h"

static volatile int keeps_going = 1;

__attribute__((no_sanitize_address)) static void *recurse(void *outer) {
    volatile char frame[1000] = {0};
    return keeps_going && recurse((void *)frame) ? outer : NULL;
}

static void overflow_slowly(void) {
    arachne_attr_t attr;
    arachne_thread_id id;
    init_one_core();
    CHECK(arachne_attr_init(&attr) == 0 && arachne_attr_setname(&attr, "abyss") == 0);
    CHECK(arachne_thread_spawn(&id, &attr, recurse, NULL) == 0);
    finish(id);
}

CASE(a_stack_overflow_is_reported) {
    const char *report = report_of_abort(overflow_slowly);
    CHECK(strstr(report, "'abyss' overflowed its 1024 KiB") && strstr(report, "--stackSize"));
}

/* It touches only the far end of its frame. */
__attribute__((no_sanitize_address)) static void *use_a_frame(void *size) {
    volatile char frame[(size_t)size];
    frame[0] = 1;
    return frame[0] == 1 ? size : NULL;
}

static void *block_for_ever(void *unused) {
    while (keeps_going) arachne_thread_block();
    return unused;
}

static size_t frame_size;

static void overflow_among_others(void) {
    init_one_core();
    for (int at = 0; at < 10; at++) start(block_for_ever, NULL);
    finish(start(use_a_frame, (void *)frame_size));
}

CASE(no_frame_that_fits_a_pthread_jumps_the_guard) {
    for (frame_size = 3 << 19; frame_size < 8 << 20; frame_size += 1 << 20) {
        CHECK(strstr(report_of_abort(overflow_among_others), "overflowed its 1024 KiB"));
    }
}

CASE(independent_threads_have_a_pthreads_stack) {
    CHECK(init_with("--independentThreads", NULL) == 0 && finish(start(use_a_frame, (void *)(7 << 20))));
}

CASE(a_stack_size_may_have_a_unit) {
    CHECK(init_with("--stackSize", "4M", NULL) == 0 && finish(start(use_a_frame, (void *)(3 << 20))));
}

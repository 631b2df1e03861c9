/* Dumps, stall reports, metrics as text, and traces. */
#include "check.h"

static char *written(int (*write)(FILE *)) {
    char *text;
    size_t length;
    FILE *stream = open_memstream(&text, &length);
    CHECK(write(stream) == 0 && fclose(stream) == 0);
    return text;
}

static int shows(int (*write)(FILE *), const char *expected) {
    char *text = written(write);
    int is_there = strstr(text, expected) != NULL;
    free(text);
    return is_there;
}

static arachne_mutex_t mutex;

__attribute__((noinline)) static void *want_the_mutex(void *argument) {
    arachne_mutex_lock(&mutex);
    arachne_mutex_unlock(&mutex);
    return argument;
}

CASE(a_dump_names_a_thread_its_routine_and_what_it_waits_for) {
    init_one_core();
    arachne_attr_t attr;
    arachne_thread_id id;
    CHECK(arachne_attr_init(&attr) == 0 && arachne_attr_setname(&attr, "eager") == 0);
    CHECK(arachne_mutex_lock(&mutex) == 0);
    CHECK(arachne_thread_spawn(&id, &attr, want_the_mutex, NULL) == 0);
    char wait[64];
    snprintf(wait, sizeof wait, "waits for mutex %p;", (void *)&mutex);
    while (!shows(arachne_dump, wait)) usleep(1000);
    CHECK(shows(arachne_dump, "\"eager\" blocked") && shows(arachne_dump, "runs want_the_mutex"));
    CHECK(shows(arachne_write_prometheus, "\narachne_spawned_total 1\n"));

    FILE *full = fopen("/dev/full", "w");
    FAILS(arachne_dump(full), ENOSPC);
    FAILS(arachne_dump(NULL), EINVAL);
    fclose(full);
    CHECK(arachne_mutex_unlock(&mutex) == 0);
    finish(id);
}

__attribute__((noinline)) static void *block_in_the_kernel(void *descriptor) {
    char byte;
    CHECK(read(*(int *)descriptor, &byte, 1) == 1);
    return NULL;
}

CASE(a_stall_is_reported_with_its_stack) {
    int log[2], release[2];
    CHECK(pipe(log) == 0 && pipe(release) == 0);
    arachne_set_errorstream(fdopen(log[1], "w"));
    CHECK(arachne_set_stall_report(10 * MILLISECOND, 1) == 0);
    init_one_core();
    FAILS(arachne_set_stall_report(0, 0), EALREADY);
    arachne_thread_id id = start(block_in_the_kernel, &release[0]);

    FILE *reports = fdopen(log[0], "r");
    char line[1000];
    CHECK(fgets(line, sizeof line, reports) && strstr(line, "stalled for"));
    CHECK(strstr(line, "runs block_in_the_kernel"));
    do CHECK(fgets(line, sizeof line, reports));
    while (!strstr(line, "block_in_the_kernel"));
    CHECK(write(release[1], "", 1) == 1);
    finish(id);
}

static arachne_trace *trace;

static int write_trace(FILE *stream) { return arachne_trace_write(trace, stream); }

CASE(a_trace_has_the_turns) {
    CHECK(arachne_trace_start() == NULL && errno == ENXIO);
    init_one_core();
    CHECK((trace = arachne_trace_start()) != NULL);
    finish(start(want_the_mutex, NULL));
    CHECK(shows(write_trace, "\"name\":\"want_the_mutex"));
    arachne_trace_stop(trace);
    arachne_trace_stop(NULL);
}

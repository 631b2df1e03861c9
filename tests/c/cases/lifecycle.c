/* Starting and stopping, options, forks and signals. */
#include "check.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

static void *same(void *argument) { return argument; }

CASE(init_takes_its_options_and_leaves_the_rest_in_order) {
    const char *argv[] = {"p", "-p", "--maxNumCores", "1", "80", "--disableLoadEstimation", "-v", NULL};
    int argc = 7;
    arachne_metrics metrics;
    CHECK(arachne_init(&argc, argv) == 0 && argc == 4 && argv[4] == NULL);
    CHECK(!strcmp(argv[1], "-p") && !strcmp(argv[2], "80") && !strcmp(argv[3], "-v"));
    usleep(60000);
    CHECK(arachne_get_metrics(&metrics, sizeof metrics) == 0 && metrics.cores == 1);
    FAILS(arachne_init(NULL, NULL), EALREADY);
}

CASE(a_bad_option_is_named_and_init_may_be_tried_again) {
    char *text;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    arachne_set_errorstream(stream);
    FAILS(init_with("--minNumCores", "two", NULL), EINVAL);
    FAILS(init_with("--minNumCores", "2", "--maxNumCores", "1", NULL), EINVAL);
    FAILS(init_with("--stackSize", "1", NULL), EINVAL);
    FAILS(init_with("--maxNumCores", NULL), EINVAL);
    FAILS(init_with("--enableArbiter=1", "--coreArbiterSocketPath", "/nonexistent", NULL), ECONNREFUSED);
    SETS(arachne_set_maxutil(1.5), EINVAL);
    SETS(arachne_set_loadfactor(-1), EINVAL);
    CHECK(strstr(text, "--minNumCores = \"two\"") && strstr(text, "--stackSize") && strstr(text, "/nonexistent"));
    arachne_set_errorstream(NULL);
    fclose(stream);
    free(text);
    SETS(arachne_set_maxutil(0.8), 0);
    CHECK(arachne_init(NULL, NULL) == 0);
    SETS(arachne_set_loadfactor(2), 0);
}

static void *stop_and_block(void *unused) {
    SETS(arachne_wait_termination(), EDEADLK);
    arachne_shutdown();
    for (;;) arachne_thread_block();
    return unused;
}

CASE(calls_before_init_and_after_shutdown_fail_and_no_joiner_hangs) {
    arachne_thread_id id;
    arachne_metrics metrics;
    FAILS(arachne_thread_create(&id, same, NULL), ENXIO);
    FAILS(arachne_get_metrics(&metrics, sizeof metrics), ENXIO);
    SETS(arachne_wait_termination(), ENXIO);
    CHECK(arachne_thread_getid() == -1);
    init_one_core();
    CHECK(arachne_thread_create(&id, stop_and_block, NULL) == 0);
    SETS(arachne_thread_join(&id), ESHUTDOWN);
    arachne_wait_termination();
    FAILS(arachne_thread_create(&id, same, NULL), ESHUTDOWN);
    CHECK(arachne_thread_spawn(&id, NULL, same, NULL) == ESHUTDOWN);
    FAILS(arachne_init(NULL, NULL), EALREADY);
}

CASE(a_fork_before_init_works_and_one_after_it_is_told_so) {
    arachne_thread_id id;
    int status;
    arachne_sleep(1000);
    for (int is_after = 0; is_after < 2; is_after++) {
        pid_t child = fork();
        if (child == 0 && is_after) {
            FAILS(arachne_thread_create(&id, same, NULL), ESHUTDOWN);
            _exit(0);
        } else if (child == 0) {
            CHECK(setsid() > 0);
            init_one_core();
            _exit(finish(start(same, &id)) != &id);
        }
        CHECK(waitpid(child, &status, 0) == child && status == 0);
        if (!is_after) init_one_core();
    }
}

static char *trap;

static void on_fault(int number) { CHECK(number == SIGSEGV && mprotect(trap, 1, PROT_WRITE) == 0); }
static void on_term(int number) { (void)number, arachne_shutdown(); }

static void *fault_and_raise(void *unused) {
    *(volatile char *)trap = 1;
    raise(SIGTERM);
    return unused;
}

CASE(the_programs_own_signal_handlers_still_run) {
    trap = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    signal(SIGSEGV, on_fault);
    signal(SIGTERM, on_term);
    init_one_core();
    arachne_thread_id id = start(fault_and_raise, NULL);
    arachne_wait_termination();
    CHECK(finish(id) == NULL && *trap == 1);
}

static void *block_for_ever(void *argument) {
    while (argument == NULL) arachne_thread_block();
    return NULL;
}

CASE(a_forked_child_cannot_join) {
    init_one_core();
    arachne_thread_id id = start(block_for_ever, NULL);
    int status;
    if (fork() == 0) _exit(arachne_thread_join_result(&id, NULL) == ESHUTDOWN ? 0 : 1);
    CHECK(wait(&status) > 0 && status == 0);
}

CASE(an_exclusive_core_is_free_again_after_a_join_or_a_destroy) {
    init_one_core();
    for (int round = 0; round < 500; round++) {
        arachne_thread_id id;
        CHECK(arachne_thread_create_with_class(&id, same, NULL, ARACHNE_CLASS_EXCLUSIVE) == 0);
        arachne_thread_join(&id);
        arachne_delegate *delegate = arachne_delegate_dedicated(NULL);
        CHECK(delegate != NULL);
        arachne_delegate_destroy(delegate);
    }
}

static void *note_process(void *seen) {
    for (;;) {
        *(volatile pid_t *)seen = getpid();
        arachne_sleep(MILLISECOND);
    }
    return NULL;
}

static void *fork_and_start_afresh(void *unused) {
    static pid_t seen;
    int status, ends[2];
    arachne_thread_id id, neighbour = start(note_process, &seen);
    CHECK(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        char report[200] = "";
        arachne_set_errorstream(fdopen(ends[1], "w"));
        arachne_sleep(20 * MILLISECOND);
        CHECK(seen != getpid());
        FAILS(arachne_thread_create(&id, same, NULL), ESHUTDOWN);
        CHECK(read(ends[0], report, sizeof report - 1) > 0 && strstr(report, "after the fork"));
        init_one_core();
        CHECK(arachne_thread_join_result(&neighbour, NULL) == ESHUTDOWN);
        _exit(finish(start(same, &id)) != &id);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    return unused;
}

CASE(a_threads_forked_child_runs_alone_and_can_start_its_own_runtime) {
    init_one_core();
    finish(start(fork_and_start_afresh, NULL));
}

CASE(options_come_from_the_environment_unless_argv_has_them) {
    arachne_metrics metrics;
    arachne_set_errorstream(NULL);
    CHECK(setenv("ARACHNE_OPTIONS", "--maxCores 1", 1) == 0);
    FAILS(arachne_init(NULL, NULL), EINVAL);
    CHECK(setenv("ARACHNE_OPTIONS", "\"--MAXNUMCORES 500m, --stackSize=2M\"\r", 1) == 0);
    CHECK(init_with("--stackSize=4M", NULL) == 0 && arachne_get_metrics(&metrics, sizeof metrics) == 0);
    CHECK(metrics.max_cores == 1 && metrics.stack_bytes == 4 << 20);
}

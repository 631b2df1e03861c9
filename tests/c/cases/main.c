/* Runs the case that is named, or lists them all. */
#include "check.h"

#include <signal.h>
#include <stdarg.h>
#include <sys/wait.h>

static struct {
    const char *name;
    void (*run)(void);
} cases[200];
static size_t case_count;

void add_case(const char *name, void (*run)(void)) {
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

int init_with(const char *first, ...) {
    const char *argv[16] = {"test", "--enableArbiter", "0", first};
    int argc = 3;
    va_list more;
    va_start(more, first);
    while (argv[argc] != NULL) argv[++argc] = va_arg(more, const char *);
    va_end(more);
    return arachne_init(&argc, argv);
}

void init_one_core(void) { CHECK(init_with("--maxNumCores", "1", NULL) == 0); }

arachne_thread_id start(arachne_routine routine, void *argument) {
    arachne_thread_id id;
    CHECK(arachne_thread_spawn(&id, NULL, routine, argument) == 0);
    return id;
}

void *finish(arachne_thread_id id) {
    void *result;
    CHECK(arachne_thread_join_result(&id, &result) == 0);
    return result;
}

struct timespec in_milliseconds(long count) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    time.tv_nsec += count * MILLISECOND;
    time.tv_sec += time.tv_nsec / 1000000000;
    time.tv_nsec %= 1000000000;
    return time;
}

const char *report_of_abort(void (*body)(void)) {
    static char report[1000];
    int ends[2], status;
    CHECK(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        dup2(ends[1], STDERR_FILENO);
        body();
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
    CHECK(read(ends[0], memset(report, 0, sizeof report), sizeof report - 1) > 0);
    return report;
}

int main(int argc, char **argv) {
    alarm(120); /* A hang fails. */
    for (size_t at = 0; at < case_count; at++) {
        if (argc == 1) {
            puts(cases[at].name);
        } else if (strcmp(argv[1], cases[at].name) == 0) {
            cases[at].run();
            arachne_shutdown();
            arachne_wait_termination();
            return 0;
        }
    }
    return argc != 1;
}

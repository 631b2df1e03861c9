/* An independent thread inherits and keeps what a pthread does. */
#include "check.h"

#include <fcntl.h>
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum { THREADS = 8, MORE_THAN_ARE_LIVE = 1200 };

static void init(void) { CHECK(init_with("--independentThreads", "--maxNumCores", "2", NULL) == 0); }

static void run_all(arachne_routine routine) {
    arachne_thread_id threads[THREADS];
    for (intptr_t at = 0; at < THREADS; at++) threads[at] = start(routine, (void *)at);
    for (int at = 0; at < THREADS; at++) finish(threads[at]);
}

static int is_blocked(int signal) {
    sigset_t set;
    CHECK(pthread_sigmask(SIG_BLOCK, NULL, &set) == 0);
    return sigismember(&set, signal);
}

static void change_mask(int how, int signal) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    CHECK(sigprocmask(how, &set, NULL) == 0);
}

static void *write_to_a_closed_socket(void *argument) {
    int ends[2];
    sigset_t pending;
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 && close(ends[1]) == 0);
    FAILS(write(ends[0], "x", 1), EPIPE);
    arachne_sleep(MILLISECOND);
    CHECK(sigpending(&pending) == 0 && sigismember(&pending, SIGPIPE));
    return argument;
}

static void *accept_with_sigpipe_blocked(void *argument) {
    change_mask(SIG_BLOCK, SIGPIPE);
    run_all(write_to_a_closed_socket);
    return argument;
}

static void *keep_own_mask(void *number) {
    int own = SIGRTMIN + (int)(intptr_t)number;
    CHECK(!is_blocked(SIGPIPE) && is_blocked(SIGUSR1));
    change_mask(SIG_BLOCK, own);
    arachne_sleep(MILLISECOND);
    for (int other = SIGRTMIN; other < SIGRTMIN + THREADS; other++) CHECK(is_blocked(other) == (other == own));
    return number;
}

CASE(a_signal_mask_is_inherited_and_kept_and_pending_signals_end_with_the_thread) {
    signal(SIGPIPE, SIG_DFL);
    init();
    finish(start(accept_with_sigpipe_blocked, NULL));
    change_mask(SIG_BLOCK, SIGUSR1);
    run_all(keep_own_mask);
    run_all(keep_own_mask);
}

static const int modes[] = {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO, FE_TONEAREST};

static void *expect_mode(void *number) {
    CHECK(fegetround() == modes[(intptr_t)number % 4]);
    return number;
}

static void *round_own_way(void *number) {
    CHECK(fegetround() == FE_TONEAREST);
    fesetround(modes[(intptr_t)number % 4]);
    arachne_sleep(MILLISECOND);
    finish(start(expect_mode, number));
    return expect_mode(number);
}

CASE(a_floating_point_mode_is_inherited_and_kept) {
    init();
    run_all(round_own_way);
    run_all(round_own_way);
}

static void *expect_user(void *user) {
    CHECK(setfsuid((uid_t)-1) == (int)(intptr_t)user);
    return user;
}

static void *expect_root_on_pool(void *argument) {
    arachne_run_blocking(expect_user, NULL);
    return expect_user(NULL), argument;
}

static void *serve_as_user(void *number) {
    void *user = (void *)(1000 + (intptr_t)number);
    expect_user(NULL);
    if ((intptr_t)number % 2) {
        setfsuid((uid_t)(intptr_t)user);
    } else {
        CHECK(syscall(SYS_setresuid, -1, user, -1) == 0);
    }
    arachne_sleep(MILLISECOND);
    finish(start(expect_user, user));
    CHECK(arachne_run_blocking(expect_user, user) == user);
    return expect_user(user); /* It ends without changing back. */
}

static arachne_sem_t started, released;

static void *wait_in_crowd(void *argument) {
    CHECK(arachne_sem_post(&started) == 0 && arachne_sem_wait(&released) == 0);
    return expect_user(NULL), argument;
}

CASE(no_thread_runs_with_anothers_credentials_on_either_kind_of_donor) {
    static arachne_thread_id crowd[MORE_THAN_ARE_LIVE];
    if (geteuid() != 0) return;
    init();
    run_all(serve_as_user);
    for (int at = 0; at < MORE_THAN_ARE_LIVE; at++) crowd[at] = start(wait_in_crowd, NULL);
    for (int at = 0; at < MORE_THAN_ARE_LIVE; at++) CHECK(arachne_sem_wait(&started) == 0);
    run_all(serve_as_user);
    run_all(expect_root_on_pool);
    for (int at = 0; at < MORE_THAN_ARE_LIVE; at++) CHECK(arachne_sem_post(&released) == 0);
    for (int at = 0; at < MORE_THAN_ARE_LIVE; at++) finish(crowd[at]);
}

static char first_folder[4096];

static void *stay_in_own_folder(void *number) {
    char folder[4096];
    CHECK(getcwd(folder, sizeof folder) && strcmp(folder, first_folder) == 0);
    const char *own = (intptr_t)number % 2 ? "/proc" : "/dev";
    CHECK(unshare(CLONE_FS) == 0 && chdir(own) == 0);
    arachne_sleep(MILLISECOND);
    CHECK(getcwd(folder, sizeof folder) && strcmp(folder, own) == 0);
    return number;
}

CASE(what_a_thread_unshares_is_its_own_and_ends_with_it) {
    CHECK(getcwd(first_folder, sizeof first_folder));
    init();
    run_all(stay_in_own_folder);
    run_all(stay_in_own_folder);
}

static void *launch_confined(void *argument) {
    pid_t child = (pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (child == 0) {
        int is_set = prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0;
        _exit(is_set && syscall(SYS_gettid) == getpid() ? 7 : 1);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 7);
    return argument;
}

CASE(a_child_that_ran_no_fork_handler_changes_its_credentials_in_place) {
    init();
    finish(start(launch_confined, NULL));
}

static void *visit_each_cpu(void *argument) {
    cpu_set_t all, one;
    CHECK(sched_getaffinity(0, sizeof all, &all) == 0);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &all)) continue;
        CPU_ZERO(&one);
        CPU_SET(cpu, &one);
        CHECK(sched_setaffinity(0, sizeof one, &one) == 0 && sched_getcpu() == cpu);
    }
    CHECK(sched_setaffinity(0, sizeof all, &all) == 0);
    return argument;
}

CASE(sched_getcpu_does_not_give_the_donors_cpu) {
    init();
    finish(start(visit_each_cpu, NULL));
}

static void *await_cpus(void *wanted) {
    cpu_set_t own;
    for (int tries = 0; sched_getaffinity(0, sizeof own, &own) != 0 || !CPU_EQUAL(&own, (cpu_set_t *)wanted); tries++) {
        CHECK(tries < 20000);
        usleep(1000);
    }
    return NULL;
}

static void *start_a_pthread(void *cpus) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, await_cpus, cpus) == 0 && pthread_join(thread, NULL) == 0);
    return NULL;
}

CASE(a_pthread_that_it_starts_does_not_keep_its_workers_pin) {
    cpu_set_t all;
    CHECK(sched_getaffinity(0, sizeof all, &all) == 0);
    CHECK(init_with("--independentThreads", "--pinWorkers=1", "--minNumCores=1", "--takeoverAfter=0", NULL) == 0);
    finish(start(start_a_pthread, &all));
}

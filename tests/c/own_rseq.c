/* An allocator that registers an rseq area of its own in each thread, as Google's tcmalloc does. It runs
 * with glibc's registration turned off, and checks that the kernel keeps the area that it sees up to date. */
#define _GNU_SOURCE
#include <arachne.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

void *__libc_malloc(size_t size);

static __thread struct {
    volatile uint32_t start, cpu;
    uint64_t rest[3];
} __attribute__((aligned(32))) area = {0, (uint32_t)-1, {0}};

/* With REGISTER_LATE set, only its first thread registers until a job begins. */
static volatile int waits_for_a_job;

void *malloc(size_t size) {
    if (waits_for_a_job) return __libc_malloc(size);
    if (area.cpu == (uint32_t)-1 && syscall(SYS_rseq, &area, sizeof area, 0, 0x53053053) != 0) abort();
    return __libc_malloc(size);
}

static void *follow_the_cpu(void *argument) {
    cpu_set_t all, one;
    waits_for_a_job = 0;
    if (sched_getaffinity(0, sizeof all, &all) != 0) abort();
    for (uint32_t cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &all)) continue;
        arachne_thread_yield();
        void *volatile block = malloc(1);
        free(block);
        CPU_ZERO(&one);
        CPU_SET(cpu, &one);
        if (sched_setaffinity(0, sizeof one, &one) != 0 || area.cpu != cpu) abort();
        sched_setaffinity(0, sizeof all, &all);
    }
    return argument;
}

int main(int argc, char **argv) {
    arachne_thread_id threads[8];
    void *volatile first = malloc(1);
    free(first);
    waits_for_a_job = getenv("REGISTER_LATE") != NULL;
    if (arachne_init(&argc, (const char **)argv) != 0) return 1;
    for (int at = 0; at < 8; at++) arachne_thread_spawn(&threads[at], NULL, follow_the_cpu, NULL);
    for (int at = 0; at < 8; at++) arachne_thread_join_result(&threads[at], NULL);
    return 0;
}

/* Counts the allocations on a worker while it creates and joins threads. The linker sends them here. */
#include <arachne.h>

static __thread long allocations;

#define COUNTED(result, name, parameters, arguments)                                               \
    result __real_##name parameters;                                                               \
    result __wrap_##name parameters { return allocations++, __real_##name arguments; }

COUNTED(void *, malloc, (size_t size), (size))
COUNTED(void *, calloc, (size_t count, size_t size), (count, size))
COUNTED(void *, realloc, (void *old, size_t size), (old, size))
COUNTED(int, posix_memalign, (void **out, size_t alignment, size_t size), (out, alignment, size))

static void *nothing(void *argument) { return argument; }

static void *count(void *unused) {
    long before = 0;
    for (int round = 0; round < 40000; round++) {
        arachne_thread_id id;
        if (round == 20000) before = allocations;
        if (round % 2 ? arachne_thread_create(&id, nothing, NULL) : arachne_thread_spawn(&id, NULL, nothing, NULL))
            return unused;
        arachne_thread_join(&id);
    }
    printf("counted %s at first, and then %ld\n", before ? "some" : "none", allocations - before);
    return unused;
}

int main(void) {
    const char *argv[] = {"count", "--minNumCores=1", "--maxNumCores=1", "--enableArbiter=0"};
    int argc = 4;
    arachne_thread_id id;
    if (arachne_init(&argc, argv) != 0 || arachne_thread_create(&id, count, NULL) != 0) return 1;
    arachne_thread_join(&id);
    return 0;
}

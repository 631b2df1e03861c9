/* What the cases share. Each case runs in a process of its own. */
#ifndef CHECK_H
#define CHECK_H

#include <Arachne/arachne_wrapper.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: failed: %s (errno %d)\n", __FILE__, __LINE__, #condition,      \
                    arachne_errno());                                                              \
            _exit(1);                                                                              \
        }                                                                                          \
    } while (0)

/* The call gives -1 and sets errno. */
#define FAILS(call, code) CHECK((call) == -1 && arachne_errno() == (code))

/* The call has no result, and sets errno. */
#define SETS(call, code) CHECK((errno = 0, (call), errno == (code)))

/* Declares a case, and adds it to those that main() knows. */
#define CASE(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); }           \
    static void name(void)

#define MILLISECOND 1000000

#ifdef __cplusplus
extern "C" {
#endif

void add_case(const char *name, void (*run)(void));

/* Calls arachne_init() with these words, which end with NULL. */
int init_with(const char *first, ...);
void init_one_core(void);

arachne_thread_id start(arachne_routine routine, void *argument);
void *finish(arachne_thread_id id);
struct timespec in_milliseconds(long count);

/* Runs `body` in a child process, which must abort. Returns what that wrote to its standard error. */
const char *report_of_abort(void (*body)(void));

#ifdef __cplusplus
}
#endif

#endif

/* Compiled as C and as C++, with nothing included first. */
#include <Arachne/arachne_wrapper.h>

arachne_mutex_t mutex = ARACHNE_MUTEX_INITIALIZER;
arachne_mutex_t recursive = ARACHNE_RECURSIVE_MUTEX_INITIALIZER;
arachne_cond_t cond = ARACHNE_COND_INITIALIZER;
arachne_rwlock_t rwlock = ARACHNE_RWLOCK_INITIALIZER;
arachne_sem_t sem = ARACHNE_SEM_INITIALIZER(3);

#if ARACHNE_VERSION_MAJOR + ARACHNE_VERSION_MINOR + ARACHNE_VERSION_PATCH == 0
#error "there is no version"
#endif

/* The original's header brings these with it. */
bool is_included = true;
const char *format = PRIu64;

/* The original's signatures. */
int (*init)(int *, const char **) = arachne_init;
void (*shut_down)(void) = arachne_shutdown;
void (*wait_termination)(void) = arachne_wait_termination;
int (*create)(struct arachne_thread_id *, void *(*)(void *), void *) = arachne_thread_create;
int (*create_with_class)(arachne_thread_id *, void *(*)(void *), void *, int) = arachne_thread_create_with_class;
void (*join)(arachne_thread_id *) = arachne_thread_join;
void (*yield)(void) = arachne_thread_yield;
int (*getid)(void) = arachne_thread_getid;
void (*set_maxutil)(double) = arachne_set_maxutil;
void (*set_loadfactor)(double) = arachne_set_loadfactor;
void (*set_errorstream)(FILE *) = arachne_set_errorstream;

/* Programs have these sizes compiled in, so they must never change. */
#define HAS_SIZE(type, bytes) typedef char size_of_##type[sizeof(type) == (bytes) ? 1 : -1]
HAS_SIZE(arachne_thread_id, 16);
HAS_SIZE(arachne_attr_t, 96);
HAS_SIZE(arachne_arguments, 32);
HAS_SIZE(arachne_mutex_t, 64);
HAS_SIZE(arachne_cond_t, 64);
HAS_SIZE(arachne_rwlock_t, 64);
HAS_SIZE(arachne_sem_t, 72);
HAS_SIZE(arachne_load, 64);

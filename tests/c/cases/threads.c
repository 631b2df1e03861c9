/* Creating, joining, signalling, keys and errno. */
#include "check.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>

static atomic_int count, is_released;

static void *add_one(void *argument) {
    CHECK(arachne_thread_getid() >= 0 && arachne_thread_getid() < 2 * sysconf(_SC_NPROCESSORS_ONLN));
    count++;
    return argument;
}

static void *await_release(void *argument) {
    while (!is_released) arachne_thread_block();
    return add_one(argument);
}

static void *flood(void *unused) {
    arachne_thread_id id;
    for (int made = 0; made < 20000; made++) {
        if (arachne_thread_create(&id, add_one, NULL) != 0) {
            CHECK(errno == EAGAIN);
            count++;
        }
    }
    return unused;
}

CASE(threads_that_are_never_joined_all_run_or_are_refused) {
    pthread_t other;
    arachne_metrics metrics;
    CHECK(init_with(NULL) == 0);
    arachne_thread_id inside = start(flood, NULL);
    CHECK(pthread_create(&other, NULL, flood, NULL) == 0);
    flood(NULL);
    CHECK(pthread_join(other, NULL) == 0 && finish(inside) == NULL);
    do CHECK(arachne_get_metrics(&metrics, sizeof metrics) == 0);
    while (metrics.threads_finished < metrics.threads_created);
    CHECK(count == 60000);
}

static void *fill_the_core(void *unused) {
    static arachne_thread_id blocked[1000];
    arachne_thread_id id;
    int made = 0;
    for (int at = 0; at < 1000; at++) {
        CHECK(arachne_thread_create(&blocked[at], await_release, NULL) == 0);
        arachne_thread_yield();
    }
    while (arachne_thread_create(&id, add_one, NULL) == 0) made++;
    CHECK(errno == EAGAIN && made > 200 && made < 300);
    is_released = 1;
    for (int at = 0; at < 1000; at++) CHECK(arachne_thread_signal(&blocked[at]) == 0);
    for (int at = 0; at < 1000; at++) arachne_thread_join(&blocked[at]);
    CHECK(count == 1000 + made);
    return unused;
}

CASE(runnable_threads_fill_a_core_and_blocked_ones_do_not) {
    init_one_core();
    finish(start(fill_the_core, NULL));
}

static void *join_it(void *id) {
    arachne_thread_id copy = *(arachne_thread_id *)id;
    arachne_thread_join(&copy);
    CHECK(count == 1);
    return NULL;
}

CASE(many_may_join_one_thread_and_its_id_stays_harmless) {
    arachne_thread_id id, none = {0};
    pthread_t other;
    CHECK(init_with(NULL) == 0 && arachne_thread_create(&id, await_release, NULL) == 0);
    arachne_thread_id first = start(join_it, &id), second = start(join_it, &id);
    CHECK(pthread_create(&other, NULL, join_it, &id) == 0);
    CHECK(arachne_thread_join_result(&id, NULL) == EINVAL && arachne_thread_detach(&id) == EINVAL);
    usleep(5000);
    is_released = 1;
    arachne_thread_signal(&id);
    CHECK(!finish(first) && !finish(second) && pthread_join(other, NULL) == 0);
    for (int round = 0; round < 3000; round++) {
        CHECK(finish(start(add_one, &id)) == &id);
        SETS(arachne_thread_join(&id), 0);
        FAILS(arachne_thread_signal(&id), ESRCH);
        CHECK(arachne_thread_join_result(&first, NULL) == ESRCH && arachne_thread_detach(&first) == ESRCH);
    }
    SETS(arachne_thread_join(&none), ESRCH);
}

static void *race_joins(void *unused) {
    for (int round = 1; round <= 20000; round++) {
        arachne_thread_id id;
        CHECK(arachne_thread_create(&id, add_one, NULL) == 0);
        for (volatile int pause = 0; pause < round % 200; pause++) {}
        arachne_thread_join(&id);
        CHECK(count == round);
    }
    return unused;
}

CASE(a_join_that_races_the_end_returns_after_it) {
    CHECK(init_with("--minNumCores=2", NULL) == 0 || init_with(NULL) == 0);
    finish(start(race_joins, NULL));
}

static void *detach_and_signal(void *parent) {
    arachne_thread_id self = arachne_thread_self();
    char name[32];
    CHECK(arachne_thread_getname(name, 3) == ERANGE && arachne_thread_getname(name, sizeof name) == 0);
    CHECK(strcmp(name, "spinner") == 0 && arachne_current_core() >= 0);
    CHECK(arachne_thread_join_result(&self, NULL) == EDEADLK);
    CHECK(arachne_thread_detach(&self) == 0 && arachne_thread_detach(&self) == EINVAL);
    SETS(arachne_thread_join(parent), EINVAL);
    volatile char deep[3 << 20];
    deep[0] = 1;
    is_released = deep[0];
    return (void *)(intptr_t)arachne_thread_signal(parent);
}

CASE(attributes_apply_and_a_thread_may_detach_itself) {
    arachne_attr_t attr;
    arachne_thread_id id, self = arachne_thread_self();
    CHECK(init_with("--minNumCores", "1", NULL) == 0 && arachne_attr_init(&attr) == 0);
    CHECK(arachne_attr_setname(&attr, "a name that is longer than the room for it") == ERANGE);
    CHECK(arachne_attr_setstacksize(&attr, 1) == EINVAL && arachne_attr_setclass(&attr, -1) == EINVAL);
    CHECK(arachne_attr_setcore(&attr, 500) == 0 && arachne_thread_spawn(&id, &attr, add_one, NULL) == EINVAL);
    CHECK(arachne_attr_setname(&attr, "spinner") == 0 && arachne_attr_setstacksize(&attr, 4 << 20) == 0);
    CHECK(arachne_attr_setcore(&attr, 0) == 0 && arachne_thread_spawn(&id, &attr, detach_and_signal, &self) == 0);
    while (!is_released) arachne_thread_block();
    arachne_thread_join(&id);
    CHECK(!arachne_thread_equal(id, self) && arachne_thread_equal(self, arachne_thread_self()));
}

static void *block_in_the_kernel(void *ends) {
    char byte;
    CHECK(read(*(int *)ends, &byte, 1) == 1 && arachne_thread_getid() == 1);
    return NULL;
}

CASE(an_exclusive_thread_may_block_in_the_kernel_while_others_run) {
    int ends[2];
    arachne_thread_id id, extra;
    init_one_core();
    CHECK(pipe(ends) == 0 && arachne_thread_create_with_class(&id, block_in_the_kernel, ends, 1) == 0);
    FAILS(arachne_thread_create_with_class(&extra, add_one, NULL, 1), EAGAIN);
    finish(start(add_one, NULL));
    CHECK(write(ends[1], "x", 1) == 1);
    arachne_thread_join(&id);
}

static arachne_key_t key, other_key;

static void destroy(void *value) {
    arachne_sleep(1000);
    CHECK(arachne_getspecific(key) == NULL);
    if (++*(int *)value == 1) CHECK(arachne_setspecific(other_key, value) == 0);
}

static void *use_a_key(void *value) {
    CHECK(arachne_getspecific(key) == NULL && arachne_setspecific(key, value) == 0);
    arachne_sleep(MILLISECOND);
    CHECK(arachne_getspecific(key) == value);
    return NULL;
}

CASE(keys_belong_to_each_thread_and_are_destroyed_before_a_join_returns) {
    int values[4] = {0};
    arachne_thread_id ids[3];
    pthread_t other;
    init_one_core();
    CHECK(arachne_key_create(&other_key, destroy) == 0 && arachne_key_create(&key, destroy) == 0);
    for (int at = 0; at < 3; at++) CHECK(arachne_thread_create(&ids[at], use_a_key, &values[at]) == 0);
    CHECK(pthread_create(&other, NULL, use_a_key, &values[3]) == 0 && pthread_join(other, NULL) == 0);
    for (int at = 0; at < 4; at++) {
        if (at < 3) arachne_thread_join(&ids[at]);
        CHECK(values[at] == 2);
    }
    CHECK(arachne_key_delete(key) == 0 && arachne_key_delete(key) == EINVAL);
    CHECK(arachne_setspecific(key, values) == EINVAL);
}

static arachne_mutex_t mutex = ARACHNE_MUTEX_INITIALIZER;

static void wait_in_some_way(int round) {
    switch (round % 4) {
    case 0: arachne_thread_yield(); break;
    case 1: arachne_thread_block_for(1000); break;
    case 2: CHECK(arachne_poll(NULL, 0, round % 64 == 2) == 0); break;
    default:
        CHECK(arachne_mutex_lock(&mutex) == 0);
        arachne_sleep(1000);
        CHECK(arachne_mutex_unlock(&mutex) == 0);
    }
}

static void *keep_errno(void *own) {
    errno = (int)(intptr_t)own;
    for (int round = 0; round < 400; round++) {
        wait_in_some_way(round);
        CHECK(errno == (intptr_t)own);
    }
    return NULL;
}

static void *keep_errno_while_moving(void *own) {
    arachne_set_errno((int)(intptr_t)own);
    for (int round = 0; round < 400; round++) {
        wait_in_some_way(round);
        CHECK(arachne_errno() == (intptr_t)own);
    }
    return NULL;
}

static void *fail_to_open(void *path) { return open(path, O_RDONLY) < 0 && arachne_thread_getid() == -1 ? path : NULL; }

static void *open_on_the_pool(void *path) { return arachne_run_blocking(fail_to_open, path) && errno == ENOENT ? path : NULL; }

CASE(errno_belongs_to_each_thread) {
    arachne_thread_id ids[16];
    arachne_attr_t attr;
    CHECK(init_with(NULL) == 0 && arachne_attr_init(&attr) == 0);
    for (intptr_t at = 0; at < 16; at++) {
        CHECK(arachne_attr_setmovable(&attr, at % 2) == 0);
        arachne_routine routine = at % 2 ? keep_errno_while_moving : keep_errno;
        CHECK(arachne_thread_spawn(&ids[at], &attr, routine, (void *)(1000 + at)) == 0);
    }
    for (int at = 0; at < 16; at++) finish(ids[at]);
    CHECK(finish(start(open_on_the_pool, "/nonexistent")) != NULL);
}

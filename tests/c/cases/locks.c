/* Locks, between Arachne threads and pthreads. */
#include "check.h"

#include <pthread.h>

static arachne_mutex_t mutex = ARACHNE_MUTEX_INITIALIZER;
static arachne_cond_t changed = ARACHNE_COND_INITIALIZER;
static arachne_rwlock_t rwlock = ARACHNE_RWLOCK_INITIALIZER;
static arachne_sem_t one_at_a_time = ARACHNE_SEM_INITIALIZER(1);
static long turn, written[2], admitted;

enum { PLAYERS = 6, ROUNDS = 300 };

static void *play(void *seat) {
    for (int round = 0; round < ROUNDS; round++) {
        CHECK(arachne_mutex_lock(&mutex) == 0);
        while (turn % PLAYERS != (intptr_t)seat) CHECK(arachne_cond_wait(&changed, &mutex) == 0);
        turn++;
        CHECK(arachne_mutex_unlock(&mutex) == 0 && arachne_cond_broadcast(&changed) == 0);

        CHECK(arachne_rwlock_wrlock(&rwlock) == 0);
        written[0]++, arachne_sleep(1), written[1]++;
        CHECK(arachne_rwlock_unlock(&rwlock) == 0 && arachne_rwlock_rdlock(&rwlock) == 0);
        CHECK(written[0] == written[1] && arachne_rwlock_unlock(&rwlock) == 0);

        CHECK(arachne_sem_wait(&one_at_a_time) == 0);
        long before = admitted;
        arachne_sleep(1);
        admitted = before + 1;
        CHECK(arachne_sem_post(&one_at_a_time) == 0);
    }
    return NULL;
}

CASE(statically_initialised_locks_exclude_and_wake) {
    arachne_thread_id ids[PLAYERS];
    pthread_t other;
    CHECK(init_with(NULL) == 0 && pthread_create(&other, NULL, play, 0) == 0);
    for (intptr_t seat = 1; seat < PLAYERS; seat++) ids[seat] = start(play, (void *)seat);
    for (int seat = 1; seat < PLAYERS; seat++) finish(ids[seat]);
    CHECK(pthread_join(other, NULL) == 0);
    CHECK(turn == PLAYERS * ROUNDS && written[1] == turn && admitted == turn);
}

static void *be_refused(void *unused) {
    struct timespec soon = in_milliseconds(2), bad = {0, -1}, now;
    int value;
    CHECK(arachne_mutex_unlock(&mutex) == EPERM && arachne_cond_wait(&changed, &mutex) == EPERM);
    CHECK(arachne_mutex_timedlock(&mutex, &soon) == 0);
    CHECK(arachne_cond_timedwait(&changed, &mutex, &soon) == ETIMEDOUT);
    now = in_milliseconds(0);
    CHECK(now.tv_sec > soon.tv_sec || now.tv_nsec >= soon.tv_nsec);
    CHECK(arachne_mutex_trylock(&mutex) == EBUSY && arachne_mutex_destroy(&mutex) == EBUSY);
    CHECK(arachne_mutex_timedlock(&mutex, &soon) == ETIMEDOUT && arachne_mutex_timedlock(&mutex, &bad) == EINVAL);
    CHECK(arachne_mutex_unlock(&mutex) == 0 && arachne_mutex_destroy(&mutex) == 0);

    CHECK(arachne_rwlock_unlock(&rwlock) == EPERM);
    CHECK(arachne_rwlock_tryrdlock(&rwlock) == 0 && arachne_rwlock_timedrdlock(&rwlock, &soon) == 0);
    CHECK(arachne_rwlock_trywrlock(&rwlock) == EBUSY && arachne_rwlock_timedwrlock(&rwlock, &soon) == ETIMEDOUT);
    CHECK(arachne_rwlock_unlock(&rwlock) == 0 && arachne_rwlock_destroy(&rwlock) == EBUSY);
    CHECK(arachne_rwlock_unlock(&rwlock) == 0 && arachne_rwlock_destroy(&rwlock) == 0);

    CHECK(arachne_sem_getvalue(&one_at_a_time, &value) == 0 && value == 1 && arachne_sem_trywait(&one_at_a_time) == 0);
    FAILS(arachne_sem_trywait(&one_at_a_time), EAGAIN);
    FAILS(arachne_sem_timedwait(&one_at_a_time, &soon), ETIMEDOUT);
    CHECK(arachne_sem_destroy(&one_at_a_time) == 0 && arachne_sem_init(&one_at_a_time, 1) == 0);

    memset(&mutex, 0x55, sizeof mutex);
    CHECK(arachne_mutex_lock(&mutex) == EINVAL && arachne_mutex_init(&mutex) == 0);
    return unused;
}

CASE(tries_and_timed_waits_fail_as_those_of_pthreads_do) {
    init_one_core();
    finish(start(be_refused, NULL));
}

struct errand {
    arachne_mutex_t mutex;
    arachne_cond_t changed;
    arachne_sem_t begun;
    int is_done;
};

static void *run_errand(void *argument) {
    struct errand *errand = argument;
    CHECK(arachne_sem_post(&errand->begun) == 0 && arachne_mutex_lock(&errand->mutex) == 0);
    errand->is_done = 1;
    CHECK(arachne_cond_signal(&errand->changed) == 0 && arachne_mutex_unlock(&errand->mutex) == 0);
    return NULL;
}

CASE(a_lock_may_be_freed_as_soon_as_it_has_been_released) {
    CHECK(init_with(NULL) == 0);
    for (int round = 0; round < 3000; round++) {
        struct errand *errand = calloc(1, sizeof *errand);
        arachne_thread_id id;
        CHECK(arachne_thread_create(&id, run_errand, errand) == 0);
        CHECK(arachne_sem_wait(&errand->begun) == 0 && arachne_sem_destroy(&errand->begun) == 0);
        CHECK(arachne_mutex_lock(&errand->mutex) == 0);
        while (!errand->is_done) CHECK(arachne_cond_wait(&errand->changed, &errand->mutex) == 0);
        CHECK(arachne_cond_destroy(&errand->changed) == 0 && arachne_mutex_unlock(&errand->mutex) == 0);
        CHECK(arachne_mutex_destroy(&errand->mutex) == 0);
        free(errand);
    }
}

static arachne_mutex_t recursive = ARACHNE_RECURSIVE_MUTEX_INITIALIZER;
static arachne_cond_t turn_changed;
static int inside, has_had_turn;

static void *lock_again_and_again(void *unused) {
    struct timespec past = in_milliseconds(0);
    CHECK(arachne_mutex_unlock(&recursive) == EPERM && arachne_cond_wait(&turn_changed, &recursive) == EPERM);
    CHECK(arachne_mutex_lock(&recursive) == 0 && arachne_mutex_lock(&recursive) == 0 && ++inside == 1);
    CHECK(arachne_mutex_trylock(&recursive) == 0 && arachne_mutex_timedlock(&recursive, &past) == 0);
    for (int depth = 4; depth > 1; depth--) {
        CHECK(arachne_mutex_unlock(&recursive) == 0);
        arachne_sleep(MILLISECOND);
    }
    CHECK(inside-- == 1 && arachne_cond_signal(&turn_changed) == 0);
    has_had_turn = 1;
    CHECK(arachne_mutex_unlock(&recursive) == 0 && arachne_mutex_unlock(&recursive) == EPERM);
    return unused;
}

CASE(a_recursive_mutex_belongs_to_a_thread_and_not_to_its_core) {
    init_one_core();
    for (int round = 0; round < 2; round++) {
        arachne_thread_id threads[3];
        CHECK(arachne_mutex_lock(&recursive) == 0 && arachne_mutex_lock(&recursive) == 0);
        for (int at = 0; at < 3; at++) threads[at] = start(lock_again_and_again, NULL);
        for (has_had_turn = 0; !has_had_turn;) CHECK(arachne_cond_wait(&turn_changed, &recursive) == 0);
        CHECK(arachne_mutex_unlock(&recursive) == 0 && arachne_mutex_destroy(&recursive) == EBUSY);
        CHECK(arachne_mutex_unlock(&recursive) == 0);
        for (int at = 0; at < 3; at++) finish(threads[at]);
        CHECK(arachne_mutex_destroy(&recursive) == 0 && arachne_mutex_init_recursive(&recursive) == 0);
    }
}

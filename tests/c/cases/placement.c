/* Stages, sets of cores and delegation. */
#include "check.h"

static int parse, execute;

static void *same(void *argument) { return argument; }

static void *visit_stages(void *unused) {
    for (int round = 0; round < 200; round++) {
        CHECK(arachne_stage_enter(parse) == 0 && arachne_stage_enter(execute) == parse);
        arachne_sleep(1000);
        CHECK(arachne_stage_enter(0) == execute);
    }
    FAILS(arachne_stage_enter(50), EINVAL);
    return unused;
}

static void *stay_put(void *argument) {
    void *result = NULL;
    FAILS(arachne_stage_enter(parse), EPERM);
    CHECK(arachne_stage_run(execute, same, argument, &result) == 0);
    return result;
}

CASE(movable_threads_enter_stages_and_others_run_in_them) {
    arachne_attr_t attr;
    arachne_thread_id id;
    arachne_set_errorstream(NULL);
    parse = arachne_stage_create("parse"), execute = arachne_stage_create("execute");
    CHECK(parse >= 8 && execute > parse && arachne_set_stay_on_node(1) == 0);
    FAILS(arachne_stage_create("parse"), EINVAL);
    FAILS(arachne_add_core_set(20), EINVAL);
    CHECK(init_with(NULL) == 0);
    FAILS(arachne_stage_create("late"), EALREADY);
    CHECK(arachne_attr_init(&attr) == 0 && arachne_attr_setmovable(&attr, 1) == 0);
    CHECK(arachne_thread_spawn(&id, &attr, visit_stages, NULL) == 0 && finish(id) == NULL);
    CHECK(finish(start(stay_put, &id)) == &id && stay_put(&attr) == &attr);
}

CASE(sets_a_delay_target_and_the_standard_classes_all_run_threads) {
    int classes[] = {20, ARACHNE_CLASS_BACKGROUND, ARACHNE_CLASS_SOLITARY};
    CHECK(arachne_add_core_set(20) == 0);
    FAILS(arachne_add_core_set(1), EINVAL);
    SETS(arachne_set_delay_target(200000), 0);
    CHECK(init_with(NULL) == 0);
    for (int at = 0; at < 3; at++) {
        arachne_attr_t attr;
        arachne_thread_id id;
        CHECK(arachne_attr_init(&attr) == 0 && arachne_attr_setclass(&attr, classes[at]) == 0);
        CHECK(arachne_thread_spawn(&id, &attr, same, &id) == 0 && finish(id) == &id);
    }
}

static long counters[1024];
static arachne_delegate *delegate;

static void *counter_for(size_t shard, void *all) { return (long *)all + shard; }
static void *add(void *counter, void *amount) { return (void *)(*(long *)counter += (long)amount); }

static void *add_in_three_ways(void *key) {
    for (int round = 0; round < 500; round++) {
        void *first, *second;
        CHECK(arachne_delegate_send(delegate, (size_t)key, add, (void *)1) == 0);
        arachne_pending *pending = arachne_delegate_begin(delegate, (size_t)key, add, (void *)1);
        CHECK(arachne_delegate_call(delegate, (size_t)key, add, (void *)1, &second) == 0);
        CHECK(arachne_delegate_finish(pending, &first) == 0 && (long)first < (long)second);
    }
    return NULL;
}

CASE(each_form_of_delegation_runs_every_operation_once) {
    CHECK(arachne_delegate_designated(0, counters) == NULL && errno == ENXIO);
    CHECK(init_with(NULL) == 0);
    CHECK(arachne_delegate_elastic(0, counter_for, counters) == NULL && errno == EINVAL);
    for (int form = 0; form < 4; form++) {
        arachne_thread_id ids[6];
        long total = 0;
        memset(counters, 0, sizeof counters);
        delegate = form == 0   ? arachne_delegate_dedicated(counters)
                   : form == 1 ? arachne_delegate_designated(1, counters)
                   : form == 2 ? arachne_delegate_flat(counter_for, counters)
                               : arachne_delegate_elastic(5, counter_for, counters);
        size_t shards = arachne_delegate_shards(delegate);
        CHECK(shards > 0);
        FAILS(arachne_delegate_call(delegate, 0, NULL, NULL, NULL), EINVAL);
        for (intptr_t at = 0; at < 6; at++) ids[at] = start(add_in_three_ways, (void *)at);
        add_in_three_ways(NULL);
        for (int at = 0; at < 6; at++) finish(ids[at]);
        CHECK(arachne_delegate_send(delegate, 0, add, (void *)1) == 0);
        arachne_delegate_destroy(delegate);
        for (size_t shard = 0; shard < shards; shard++) total += counters[shard];
        CHECK(total == 7 * 1500 + 1);
    }
}

static void *add_and_pass_on(void *counter, void *left) {
    ++*(long *)counter;
    if (left != NULL) {
        CHECK(arachne_delegate_send(delegate, (size_t)left, add_and_pass_on, (void *)((long)left - 1)) == 0);
    }
    return NULL;
}

CASE(destroying_a_delegate_waits_for_what_its_operations_hand_over) {
    CHECK(init_with(NULL) == 0 && (delegate = arachne_delegate_elastic(2, counter_for, counters)) != NULL);
    CHECK(arachne_delegate_send(delegate, 0, add_and_pass_on, (void *)999) == 0);
    arachne_delegate_destroy(delegate);
    CHECK(counters[0] + counters[1] == 1000);
}

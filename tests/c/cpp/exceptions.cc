// Each thread keeps its own exceptions, wherever it blocks.
#include <sys/socket.h>

#include <stdexcept>

#include "check.hh"

static void* nothing(void* unused) { return unused; }

static void blockInEachWay(int number) {
    static Arachne::SleepLock lock;
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    pollfd never = {ends[0], POLLIN, 0};
    Arachne::yield();
    Arachne::sleep((number + 1) * MILLISECOND);
    arachne_run_blocking(nothing, nullptr);
    CHECK(arachne_poll(&never, 1, 1) == 0 && close(ends[0]) == 0 && close(ends[1]) == 0);
    std::lock_guard<Arachne::SleepLock> guard(lock);
    together(1, [](int) { CHECK(!std::current_exception()); });
}

static void rethrowAfterBlocking(int number) {
    const std::string own = "the error of request " + std::to_string(number);
    std::string caught;
    try {
        try {
            throw std::runtime_error(own);
        } catch (const std::exception& error) {
            blockInEachWay(number);
            CHECK(own == error.what());
            throw;
        }
    } catch (const std::exception& error) {
        caught = error.what();
    }
    CHECK(caught == own && !std::current_exception());
}

CASE(light_threads_may_block_inside_catch) {
    init_one_core();
    together(4, rethrowAfterBlocking);
}

CASE(independent_threads_may_block_inside_catch) {
    CHECK(init_with("--independentThreads", nullptr) == 0);
    together(4, rethrowAfterBlocking);
}

static int stages[2];

static void* changeCoresInsideCatch(void* unused) {
    try {
        throw 7;
    } catch (int) {
        const std::exception_ptr own = std::current_exception();
        for (int hop = 0; hop < 200; hop++) {
            CHECK(arachne_stage_enter(stages[hop % 2]) >= 0 && std::current_exception() == own);
        }
    }
    return unused;
}

CASE(a_movable_thread_takes_its_exception_along) {
    arachne_attr_t attr;
    arachne_thread_id threads[3];
    stages[0] = arachne_stage_create("first");
    stages[1] = arachne_stage_create("second");
    initTwoCores();
    CHECK(arachne_attr_init(&attr) == 0 && arachne_attr_setmovable(&attr, 1) == 0);
    for (auto& thread : threads) CHECK(arachne_thread_spawn(&thread, &attr, changeCoresInsideCatch, nullptr) == 0);
    for (auto& thread : threads) finish(thread);
}

#ifdef __cpp_lib_uncaught_exceptions
struct BlocksAsItUnwinds {
    ~BlocksAsItUnwinds() {
        blockInEachWay(0);
        CHECK(std::uncaught_exceptions() == 1);
    }
};

CASE(only_its_own_exceptions_count_as_uncaught) {
    init_one_core();
    together(4, [](int) {
        CHECK(std::uncaught_exceptions() == 0);
        try {
            BlocksAsItUnwinds guard;
            throw 1;
        } catch (int) {
            CHECK(std::uncaught_exceptions() == 0);
        }
    });
}
#endif

static void* escape(void*) { throw std::runtime_error("escaped"); }

CASE(an_exception_that_leaves_a_thread_terminates) {
    const auto fromCpp = [] { init_one_core(), Arachne::join(Arachne::createThread(escape, nullptr)); };
    const auto fromC = [] { init_one_core(), finish(start(escape, nullptr)); };
    CHECK(strstr(report_of_abort(fromCpp), "escaped") && strstr(report_of_abort(fromC), "terminate called"));
}

static void throwInLongTurn(int number) {
    const std::string own = "the error of request " + std::to_string(number);
    for (int round = 0; round < 1000; round++) {
        try {
            throw std::runtime_error(own);
        } catch (const std::exception& error) {
            CHECK(own == error.what());
        }
        CHECK(!std::current_exception());
    }
}

CASE(independent_threads_may_be_preempted_as_they_throw) {
    CHECK(init_with("--independentThreads", "--preemptAfter=50us", "--maxNumCores=2", nullptr) == 0);
    arachne_metrics metrics;
    do {
        together(6, throwInLongTurn);
        CHECK(arachne_get_metrics(&metrics, sizeof metrics) == 0);
    } while (metrics.preemptions < 500);
}

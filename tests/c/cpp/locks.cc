// The original's locks, and the standard's.
#include "check.hh"

template <class Lock>
static void countUnder(Lock& lock, bool blocksInside) {
    long total = 0;
    together(8, [&](int) {
        for (int round = 0; round < 500; round++) {
            std::lock_guard<Lock> guard(lock);
            const long before = total;
            if (blocksInside) Arachne::yield();
            total = before + 1;
        }
    });
    std::unique_lock<Lock> guard(lock, std::try_to_lock);
    CHECK(total == 4000 && guard.owns_lock() && !lock.try_lock());
}

CASE(each_lock_excludes) {
    Arachne::SpinLock yielding, spinning("spinning", false);
    Arachne::SleepLock sleeping;
    initTwoCores();
    countUnder(yielding, true);
    countUnder(spinning, false);
    countUnder(sleeping, true);
}

// Threads take turns. One that yielded with a lock that does not would hang its core.
template <class Lock>
static void takeTurnsUnder(Lock& lock) {
    Arachne::ConditionVariable changed;
    int turn = 0;
    together(4, [&](int number) {
        for (int round = 0; round < 300; round++) {
            std::unique_lock<Lock> guard(lock);
            while (turn % 4 != number) changed.wait(guard);
            turn++;
            changed.notifyAll();
        }
    });
    lock.lock();
    CHECK(turn == 1200 && !changed.waitFor(lock, MILLISECOND));
    lock.unlock();
}

CASE(a_condition_variable_takes_any_lock) {
    Arachne::SpinLock spinning(false);
    Arachne::SleepLock sleeping;
    std::mutex standard;
    initTwoCores();
    takeTurnsUnder(spinning);
    takeTurnsUnder(sleeping);
    takeTurnsUnder(standard);
}

CASE(a_semaphore_counts_even_for_a_cancelled_thread) {
    Arachne::Semaphore semaphore;
    int message = 0;
    initTwoCores();
    semaphore.notify();
    semaphore.notify();
    CHECK(semaphore.try_wait());
    semaphore.reset();
    CHECK(!semaphore.try_wait());
    const Arachne::ThreadId waiter = Arachne::createThread([&] {
        const Arachne::ThreadId self = Arachne::getThreadId();
        CHECK(arachne_thread_cancel(&self) == 0);
        semaphore.wait();
        CHECK(message == 7);
    });
    Arachne::sleep(5 * MILLISECOND);
    message = 7;
    semaphore.notify();
    Arachne::join(waiter);
    CHECK(!semaphore.try_wait());
}

static int connectSlowly() {
    Arachne::sleep(5 * MILLISECOND);
    return 7;
}

CASE(the_standards_locks_and_statics_hold_across_a_block_in_independent_threads) {
    static thread_local int own;
    std::recursive_mutex recursive;
    int inside = 0;
    CHECK(init_with("--independentThreads", "--maxNumCores=1", nullptr) == 0);
    together(3, [&](int number) {
        own = number;
        static const int connection = connectSlowly();
        std::lock_guard<std::recursive_mutex> outer(recursive), inner(recursive);
        CHECK(++inside == 1);
        Arachne::sleep(MILLISECOND);
        CHECK(inside-- == 1 && own == number && connection == 7);
    });
}

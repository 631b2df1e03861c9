// The C++ side of the benchmark.
#include <Arachne/Arachne.h>

#include "sampler.h"

static void arriveWith(int number, void* pointer) {
    arrive(pointer);
    if (number != 7 || pointer != samples) abort();
}

static Arachne::ConditionVariable condition;
static Arachne::SleepLock lock;
static std::atomic<bool> isWaiting;

static void awaitNotices() {
    std::lock_guard<Arachne::SleepLock> held(lock);
    while (!is_stopped()) {
        isWaiting = true;
        condition.wait(lock);
        arrive(nullptr);
    }
}

// Returns once the waiter has released the lock.
static void awaitWaiter() {
    while (!isWaiting.exchange(false)) {}
    while (!lock.try_lock()) {}
    lock.unlock();
}

static uint64_t lastExit;
static int legs;

// Records the time from the last instruction of the thread before to its own first.
static void leg() {
    const uint64_t gap = ticks() - lastExit;
    if (legs++ > 0) samples[legs - 2] = static_cast<double>(gap) * per_tick;
    lastExit = ticks();
}

static void* measure(void* kind) {
    const std::string name = static_cast<char*>(kind);
    if (name == "create") {
        HAND_OFFS(!Arachne::createThread(arriveWith, 7, samples));
    } else if (name == "notify") {
        set_stopped(0);
        const Arachne::ThreadId waiter = Arachne::createThreadOnCore(1, awaitNotices);
        PREPARED_HAND_OFFS(awaitWaiter(), (condition.notifyOne(), 0));
        awaitWaiter();
        set_stopped(1);
        condition.notifyOne();
        Arachne::join(waiter);
    } else if (name == "exit") {
        legs = 0;
        for (int at = 0; at <= count; at++) {
            if (!Arachne::createThread(leg)) abort();
        }
        while (legs <= count) Arachne::yield();
    } else if (name == "null") {
        LAPS(500, (Arachne::yield(), 0));
    } else if (name == "yield") {
        measure_yields();
    } else {
        try {
            throw name;
        } catch (const std::string&) {
            measure_yields();
        }
    }
    return nullptr;
}

int main(int argc, const char** argv) {
    Arachne::init(&argc, argv);
    return answer_requests(measure);
}

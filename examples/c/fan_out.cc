// The original's C++ interface: a thread for each part of a sum.
#include <Arachne/Arachne.h>

#include <cstdio>
#include <mutex>
#include <vector>

static void addRange(long from, long to, long& total, Arachne::SleepLock& lock) {
    long sum = 0;
    for (long number = from; number < to; number++) sum += number;
    std::lock_guard<Arachne::SleepLock> guard(lock);
    total += sum;
}

static void addAll(long parts) {
    long total = 0;
    Arachne::SleepLock lock;
    std::vector<Arachne::ThreadId> threads;
    for (long from = 0; from < parts * 1000; from += 1000) {
        threads.push_back(Arachne::createThread(addRange, from, from + 1000, std::ref(total), std::ref(lock)));
        // The cores are full.
        if (!threads.back()) addRange(from, from + 1000, total, lock);
    }
    for (Arachne::ThreadId thread : threads) Arachne::join(thread);
    std::printf("%ld\n", total);
    Arachne::shutDown();
}

int main(int argc, const char** argv) {
    Arachne::init(&argc, argv);
    if (!Arachne::createThread(addAll, 1000)) return 1;
    Arachne::waitForTermination();
}

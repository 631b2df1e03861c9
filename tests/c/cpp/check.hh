// What the C++ cases share. They also run under the sanitizers, so they have no races or leaks.
#include <Arachne/Arachne.h>

#include "../cases/check.h"

// Runs `count` threads at once, and gives each its number.
template <class Body>
void together(int count, Body body) {
    std::vector<Arachne::ThreadId> threads;
    for (int number = 0; number < count; number++) {
        threads.push_back(Arachne::createThread(body, number));
        CHECK(threads.back() != Arachne::NullThread);
    }
    for (Arachne::ThreadId thread : threads) Arachne::join(thread);
}

inline void initTwoCores() { CHECK(init_with("--minNumCores=2", "--maxNumCores=2", nullptr) == 0); }

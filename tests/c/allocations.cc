// Counts the calls of operator new while threads with closures of several kinds are created and joined.
#include <Arachne/Arachne.h>

#include <array>
#include <memory>

static std::atomic<int> allocations;

__attribute__((noinline)) void* operator new(size_t size) { return allocations++, malloc(size); }
__attribute__((noinline)) void operator delete(void* memory) noexcept { free(memory); }
__attribute__((noinline)) void operator delete(void* memory, size_t) noexcept { free(memory); }

template <class Argument>
static void count(const char* name, Argument (*make)()) {
    const int before = allocations;
    for (int round = 0; round < 3000; round++) Arachne::join(Arachne::createThread([](int, Argument) {}, 1, make()));
    printf("%s: %d\n", name, allocations - before);
}

template <class Argument>
static Argument empty() {
    return Argument();
}

int main(int argc, const char** argv) {
    Arachne::init(&argc, argv);
    count("plain", empty<long>);
    count("move-only", empty<std::unique_ptr<int>>);
    count("100 bytes", empty<std::array<char, 100>>);
    count("200 bytes", empty<std::array<char, 200>>);
}

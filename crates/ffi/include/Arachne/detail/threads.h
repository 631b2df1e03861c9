// The threads of the C++ interface. Include Arachne/Arachne.h instead.
#ifndef ARACHNE_DETAIL_THREADS_H
#define ARACHNE_DETAIL_THREADS_H

#include "closure.h"

namespace Arachne {

// Identifies a thread. It may be copied freely, stays safe to use after the thread has ended, and
// serves the C interface too.
struct ThreadId : arachne_thread_id {
    constexpr ThreadId() : arachne_thread_id() {}
    constexpr ThreadId(arachne_thread_id id) : arachne_thread_id(id) {}

    friend bool operator==(const ThreadId& first, const ThreadId& second) {
        return first.context == second.context && first.generation == second.generation;
    }
    friend bool operator!=(const ThreadId& first, const ThreadId& second) { return !(first == second); }
    bool operator!() const { return context == nullptr; }
};

// Identifies no thread.
constexpr ThreadId NullThread;

namespace detail {

template <class... Parts>
ThreadId create(int threadClass, int core, Parts&&... parts) {
    ThreadId id;
    Launcher<ClosureOf<Parts...>>{&id, threadClass, core}.launch(std::forward<Parts>(parts)...);
    return id;
}

}  // namespace detail

// Starts a thread that calls `function` with `arguments`. Both are copied or moved to the thread. As with
// std::bind, a reference parameter gets the copy unless it is given std::ref. Up to 120 bytes of them
// need no allocation, unless about a thousand such threads have yet to start.
//
// An exception that leaves `function` calls std::terminate.
//
// It returns NullThread, and sets errno, where arachne_thread_create() fails. That includes a core that
// has too many threads waiting. Whatever was moved in has then been destroyed.
template <class Function, class... Arguments>
ThreadId createThread(Function&& function, Arguments&&... arguments) {
    return detail::create(ARACHNE_CLASS_NORMAL, -1, std::forward<Function>(function),
                          std::forward<Arguments>(arguments)...);
}

// As createThread(), on the held core at this index, counted from 0.
template <class Function, class... Arguments>
ThreadId createThreadOnCore(uint32_t core, Function&& function, Arguments&&... arguments) {
    // To the C interface, a negative index means any core.
    const int index = core > INT32_MAX ? INT32_MAX : static_cast<int>(core);
    return detail::create(ARACHNE_CLASS_NORMAL, index, std::forward<Function>(function),
                          std::forward<Arguments>(arguments)...);
}

// As createThread(), with an ARACHNE_CLASS_ value: 0 is normal, and 1 is exclusive.
template <class Function, class... Arguments>
ThreadId createThreadWithClass(int threadClass, Function&& function, Arguments&&... arguments) {
    return detail::create(threadClass, -1, std::forward<Function>(function), std::forward<Arguments>(arguments)...);
}

// Returns the caller's id, or NullThread on a plain pthread.
inline ThreadId getThreadId() { return arachne_thread_getid() < 0 ? NullThread : ThreadId(arachne_thread_self()); }

// As arachne_thread_join().
inline void join(ThreadId id) { arachne_thread_join(&id); }

// As arachne_thread_yield().
inline void yield() { arachne_thread_yield(); }

// As arachne_sleep().
inline void sleep(uint64_t nanoseconds) { arachne_sleep(nanoseconds); }

// As arachne_thread_block(), and so it may return spuriously.
inline void block() { arachne_thread_block(); }

// As arachne_thread_signal(). A thread that has ended is ignored.
inline void signal(ThreadId id) { arachne_thread_signal(&id); }

}  // namespace Arachne

#endif

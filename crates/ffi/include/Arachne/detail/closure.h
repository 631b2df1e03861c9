// Carries a callable and its arguments to a new thread. Include Arachne/Arachne.h instead.
//
// A closure goes by the first of these that it fits:
//
//   1. In the message that starts the thread, if it is small and may be copied as bytes.
//   2. In a slot of a static table, which the thread frees as it starts.
//   3. On the heap.
#ifndef ARACHNE_DETAIL_CLOSURE_H
#define ARACHNE_DETAIL_CLOSURE_H

#include <atomic>
#include <functional>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>

#include "../../arachne.h"

namespace Arachne {
namespace detail {

// C++11 has neither std::index_sequence nor std::invoke.
template <size_t...>
struct Indexes {};
template <size_t Count, size_t... Rest>
struct MakeIndexes : MakeIndexes<Count - 1, Count - 1, Rest...> {};
template <size_t... All>
struct MakeIndexes<0, All...> {
    using Type = Indexes<All...>;
};

template <class Function>
Function& callable(Function& function) {
    return function;
}
template <class Member, class Class>
auto callable(Member Class::*& member) -> decltype(std::mem_fn(member)) {
    return std::mem_fn(member);
}

// Arguments are moved into the call, as by std::thread. If the function does not accept that, they are
// passed as lvalues, as by std::bind. The first parameter only ranks the two.
template <class Function, class... Arguments>
auto call(int, Function&& function, Arguments&... arguments)
    -> decltype(void(std::move(function)(std::move(arguments)...))) {
    static_cast<void>(std::move(function)(std::move(arguments)...));
}
template <class Function, class... Arguments>
void call(long, Function&& function, Arguments&... arguments) {
    static_cast<void>(function(arguments...));
}

// Unlike a std::tuple, a class derived from these is trivial to copy if its values are.
template <size_t Index, class Value>
struct Field {
    template <class From>
    Field(Indexes<>, From&& from) : value(std::forward<From>(from)) {}
    Value value;
};

template <class Positions, class... Parts>
struct Closure;

template <size_t... Index, class Function, class... Arguments>
struct Closure<Indexes<Index...>, Function, Arguments...> : Field<0, Function>, Field<Index + 1, Arguments>... {
    template <class From, class... Froms>
    Closure(Indexes<> tag, From&& function, Froms&&... arguments)
        : Field<0, Function>(tag, std::forward<From>(function)),
          Field<Index + 1, Arguments>(tag, std::forward<Froms>(arguments))... {}

    void run() {
        detail::call(0, detail::callable(this->Field<0, Function>::value), this->Field<Index + 1, Arguments>::value...);
    }
};

// The parts are a function and its arguments.
template <class... Parts>
using ClosureOf = Closure<typename MakeIndexes<sizeof...(Parts) - 1>::Type, typename std::decay<Parts>::type...>;

// Room for one closure, with a lock that is only ever tried.
struct alignas(128) Slot {
    alignas(64) unsigned char bytes[120];
    std::atomic<bool> isTaken;

    // Returns null if many threads have yet to start.
    static Slot* take() {
        enum : size_t { COUNT = 1024, TRIES = 16 };
        static Slot slots[COUNT];
        static std::atomic<size_t> next;
        for (size_t tries = 0; tries < TRIES; tries++) {
            Slot& slot = slots[next.fetch_add(1, std::memory_order_relaxed) % COUNT];
            if (!slot.isTaken.exchange(true, std::memory_order_acquire)) return &slot;
        }
        return nullptr;
    }

    struct Free {
        void operator()(Slot* slot) const { slot->isTaken.store(false, std::memory_order_release); }
    };
};

// A thread's routine is noexcept, so an exception that leaves it ends the program by std::terminate.
template <class Body>
struct Launcher {
    using FitsMessage = std::integral_constant<bool, sizeof(Body) <= sizeof(arachne_arguments) &&
                                                         alignof(Body) <= alignof(arachne_arguments) &&
                                                         std::is_trivially_copy_constructible<Body>::value &&
                                                         std::is_trivially_destructible<Body>::value>;
    using FitsSlot = std::integral_constant<bool, sizeof(Body) <= sizeof(Slot::bytes) && alignof(Body) <= 64>;

    arachne_thread_id* id;
    int threadClass, core;

    // Leaves *id unchanged if it fails.
    template <class... Parts>
    void launch(Parts&&... parts) {
        byMessage(FitsMessage(), std::forward<Parts>(parts)...);
    }

  private:
    struct Destroy {
        void operator()(Body* body) const { body->~Body(); }
    };

    template <class... Parts>
    void byMessage(std::true_type, Parts&&... parts) {
        arachne_arguments message = {{0, 0, 0, 0}};
        ::new (static_cast<void*>(&message)) Body(Indexes<>(), std::forward<Parts>(parts)...);
        arachne_thread_create_with_copy(id, runFromMessage, &message, threadClass, core);
    }
    template <class... Parts>
    void byMessage(std::false_type, Parts&&... parts) {
        bySlot(FitsSlot(), std::forward<Parts>(parts)...);
    }

    template <class... Parts>
    void bySlot(std::true_type, Parts&&... parts) {
        std::unique_ptr<Slot, Slot::Free> slot(Slot::take());
        if (!slot) return bySlot(std::false_type(), std::forward<Parts>(parts)...);
        std::unique_ptr<Body, Destroy> body(::new (static_cast<void*>(slot->bytes))
                                                Body(Indexes<>(), std::forward<Parts>(parts)...));
        if (!create(runFromSlot, slot.get())) return;
        body.release();
        slot.release();
    }
    template <class... Parts>
    void bySlot(std::false_type, Parts&&... parts) {
        std::unique_ptr<char[]> block(new char[sizeof(Body) + alignof(Body)]);
        std::unique_ptr<Body, Destroy> body(::new (alignedIn(block.get())) Body(Indexes<>(), std::forward<Parts>(parts)...));
        if (!create(runFromHeap, block.get())) return;
        body.release();
        block.release();
    }

    // Before C++17, `new` does not heed a large alignment.
    static void* alignedIn(void* block) {
        size_t size = sizeof(Body) + alignof(Body);
        return std::align(alignof(Body), sizeof(Body), block, size);
    }

    bool create(arachne_routine routine, void* place) {
        const arachne_arguments message = {{reinterpret_cast<uintptr_t>(place), 0, 0, 0}};
        return arachne_thread_create_with_copy(id, routine, &message, threadClass, core) == 0;
    }

    template <class Place>
    static Place* placeIn(void* message) {
        return reinterpret_cast<Place*>(static_cast<arachne_arguments*>(message)->words[0]);
    }

    static void* runFromMessage(void* message) noexcept {
        static_cast<Body*>(message)->run();
        return nullptr;
    }

    static Body takeFrom(Slot* taken) {
        const std::unique_ptr<Slot, Slot::Free> slot(taken);
        const std::unique_ptr<Body, Destroy> body(static_cast<Body*>(static_cast<void*>(slot->bytes)));
        return std::move(*body);
    }

    static void* runFromSlot(void* message) noexcept {
        takeFrom(placeIn<Slot>(message)).run();
        return nullptr;
    }

    static void* runFromHeap(void* message) noexcept {
        const std::unique_ptr<char[]> block(placeIn<char>(message));
        std::unique_ptr<Body, Destroy>(static_cast<Body*>(alignedIn(block.get())))->run();
        return nullptr;
    }
};

}  // namespace detail
}  // namespace Arachne

#endif

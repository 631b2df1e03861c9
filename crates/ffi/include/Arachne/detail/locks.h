// The locks of the C++ interface. Include Arachne/Arachne.h instead.
//
// They work on plain pthreads too, and with std::lock_guard and std::unique_lock. They have no way to
// report a cancellation, so a cancelled thread still waits for a lock or a semaphore.
#ifndef ARACHNE_DETAIL_LOCKS_H
#define ARACHNE_DETAIL_LOCKS_H

#include <stdlib.h>

#include <atomic>
#include <chrono>

#include "../../arachne.h"

namespace Arachne {
namespace detail {

inline std::atomic<FILE*>& errorStream() {
    static std::atomic<FILE*> stream(stderr);
    return stream;
}

inline std::atomic<bool>& isSilent() {
    static std::atomic<bool> silent(false);
    return silent;
}

inline FILE* logStream() { return isSilent() ? nullptr : errorStream().load(); }

// Calls `acquire`, which returns an error number, and again under a shield if that was ECANCELED.
// After any other error the caller cannot go on. The library has reported its cause.
template <class Acquire>
void acquireOrAbort(Acquire acquire) {
    const arachne_routine again = [](void* call) { return (*static_cast<Acquire*>(call))() == 0 ? call : nullptr; };
    const int error = acquire();
    if (error != 0 && (error != ECANCELED || arachne_shield(again, &acquire) == nullptr)) abort();
}

}  // namespace detail

// A lock whose waiters keep trying. For each second that one waits, the lock's name goes to the error
// stream. One that does not yield must not be held across a call that may block.
class SpinLock {
  public:
    // The name is not copied.
    constexpr explicit SpinLock(const char* name, bool shouldYield = true)
        : isLocked_(false), shouldYield_(shouldYield), name_(name) {}
    constexpr explicit SpinLock(bool shouldYield) : SpinLock("unnamed", shouldYield) {}
    constexpr SpinLock() : SpinLock(true) {}

    void lock() {
        if (isLocked_.exchange(true, std::memory_order_acquire)) wait();
    }
    bool try_lock() {
        return !isLocked_.load(std::memory_order_relaxed) && !isLocked_.exchange(true, std::memory_order_acquire);
    }
    void unlock() { isLocked_.store(false, std::memory_order_release); }
    void setName(const char* name) { name_ = name; }

  private:
    __attribute__((noinline)) void wait() {
        // Reading the clock also serves as the pause between tries.
        using Clock = std::chrono::steady_clock;
        for (Clock::time_point since = Clock::now(); !try_lock();) {
            if (shouldYield_) arachne_thread_yield();
            if (Clock::now() - since < std::chrono::seconds(1)) continue;
            since = Clock::now();
            FILE* stream = detail::logStream();
            if (stream == nullptr) continue;
            fprintf(stream, "arachne: a thread has waited a second for the SpinLock \"%s\"\n", name_ ? name_ : "");
            fflush(stream);
        }
    }

    std::atomic<bool> isLocked_;
    bool shouldYield_;
    const char* name_;
};

// A lock whose waiters block. It may be held across any call.
class SleepLock {
  public:
    constexpr SleepLock() : mutex_() {}
    SleepLock(const SleepLock&) = delete;
    SleepLock& operator=(const SleepLock&) = delete;
    ~SleepLock() { arachne_mutex_destroy(&mutex_); }

    void lock() {
        detail::acquireOrAbort([this] { return arachne_mutex_lock(&mutex_); });
    }
    bool try_lock() { return arachne_mutex_trylock(&mutex_) == 0; }
    void unlock() { arachne_mutex_unlock(&mutex_); }

  private:
    arachne_mutex_t mutex_;
};

// Works with anything that has lock() and unlock(). A wait may end spuriously. A notifier never blocks,
// and need not hold the lock.
class ConditionVariable {
  public:
    constexpr ConditionVariable() : cond_() {}
    ConditionVariable(const ConditionVariable&) = delete;
    ConditionVariable& operator=(const ConditionVariable&) = delete;
    ~ConditionVariable() { arachne_cond_destroy(&cond_); }

    template <class Lock>
    void wait(Lock& lock) {
        waitFor(lock, UINT64_MAX);
    }

    // Returns whether it was notified in time.
    template <class Lock>
    bool waitFor(Lock& lock, uint64_t nanoseconds) {
        const int error = arachne_cond_wait_unlocking(&cond_, unlock<Lock>, &lock, nanoseconds);
        if (error == EINVAL || error == ENOTRECOVERABLE) abort();
        lock.lock();
        return error == 0;
    }

    void notifyOne() { arachne_cond_signal(&cond_); }
    void notifyAll() { arachne_cond_broadcast(&cond_); }

  private:
    template <class Lock>
    static void unlock(void* lock) noexcept {
        static_cast<Lock*>(lock)->unlock();
    }

    arachne_cond_t cond_;
};

// A count that starts at zero. Each notify() lets one wait() return.
class Semaphore {
  public:
    constexpr Semaphore() : semaphore_() {}
    Semaphore(const Semaphore&) = delete;
    Semaphore& operator=(const Semaphore&) = delete;
    ~Semaphore() { arachne_sem_destroy(&semaphore_); }

    void notify() { arachne_sem_post(&semaphore_); }
    void wait() {
        detail::acquireOrAbort([this] { return arachne_sem_wait(&semaphore_) == 0 ? 0 : arachne_errno(); });
    }
    bool try_wait() { return arachne_sem_trywait(&semaphore_) == 0; }

    // Discards the notifications so far.
    void reset() {
        int count = 0;
        arachne_sem_getvalue(&semaphore_, &count);
        while (count > 0 && try_wait()) count--;
    }

  private:
    arachne_sem_t semaphore_;
};

}  // namespace Arachne

#endif

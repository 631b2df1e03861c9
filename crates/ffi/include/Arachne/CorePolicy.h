// The cores that the runtime holds, as programs for the original Arachne ask about them.
#ifndef ARACHNE_CORE_POLICY_H
#define ARACHNE_CORE_POLICY_H

#include <condition_variable>
#include <map>
#include <mutex>

#include "detail/threads.h"

namespace Arachne {

// It only answers questions. arachne_set_policy() replaces the policy.
class CorePolicy {
  public:
    // The indexes that createThreadOnCore() takes, which count from 0.
    class CoreList {
      public:
        explicit CoreList(int size) : size_(size) {}
        int size() const { return size_; }
        int get(size_t at) const { return static_cast<int>(at); }
        int operator[](size_t at) const { return get(at); }

      private:
        int size_;
    };

    // The cores that are held now. They are the same for every class.
    CoreList getCores(int /* threadClass */) const {
        arachne_metrics metrics;
        return CoreList(arachne_get_metrics(&metrics, sizeof metrics) == 0 ? static_cast<int>(metrics.cores) : 0);
    }
};

inline CorePolicy* getCorePolicy() {
    static CorePolicy policy;
    return &policy;
}

namespace detail {

struct IdleCores {
    std::mutex mutex;
    std::condition_variable changed;
    // For each core, how often it has been made idle or busy. It is odd while the core is idle.
    std::map<int, unsigned> changes;
};

// It is never destroyed, since a core may be idle at exit.
inline IdleCores& idleCores() {
    static IdleCores* cores = new IdleCores;
    return *cores;
}

}  // namespace detail

// Puts the kernel thread of the core at this index to sleep until unidleCore(). Without takeover, nothing
// runs there meanwhile. If that fails, it sets errno as createThreadOnCore() does.
inline void idleCore(int core) {
    detail::IdleCores& cores = detail::idleCores();
    std::unique_lock<std::mutex> lock(cores.mutex);
    if (cores.changes[core] % 2 != 0) return;
    const unsigned change = ++cores.changes[core];
    lock.unlock();
    createThreadOnCore(static_cast<uint32_t>(core), [&cores, core, change] {
        std::unique_lock<std::mutex> held(cores.mutex);
        cores.changed.wait(held, [&] { return cores.changes[core] != change; });
    });
}

inline void unidleCore(int core) {
    detail::IdleCores& cores = detail::idleCores();
    std::lock_guard<std::mutex> lock(cores.mutex);
    cores.changes[core] += cores.changes[core] % 2;
    cores.changed.notify_all();
}

}  // namespace Arachne

#endif

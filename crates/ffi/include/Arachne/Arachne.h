// The C++ interface of the original Arachne, over this library's C interface. It needs C++11.
//
// This file starts and stops the runtime. The files that it includes document the rest.
#ifndef ARACHNE_ARACHNE_H
#define ARACHNE_ARACHNE_H

// Programs written for the original expect these to come with it.
#include <assert.h>
#include <string.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <mutex>
#include <queue>
#include <string>
#include <system_error>
#include <vector>

#include "CorePolicy.h"
#include "Logger.h"
#include "detail/locks.h"
#include "detail/threads.h"

namespace Arachne {

// Settings for init(). Zero means the default, and the command line overrides them. Afterwards the
// three numbers hold the values in force. They are weak, so that every source file shares one of each.
extern uint32_t minNumCores, maxNumCores;
extern int stackSize;
extern bool disableLoadEstimation;
__attribute__((weak)) uint32_t minNumCores = 0;
__attribute__((weak)) uint32_t maxNumCores = 0;
__attribute__((weak)) int stackSize = 0;
__attribute__((weak)) bool disableLoadEstimation = false;

namespace detail {

inline std::vector<std::string> settingsAsOptions() {
    std::vector<std::string> options;
    if (minNumCores != 0) options.push_back("--minNumCores=" + std::to_string(minNumCores));
    if (maxNumCores != 0) options.push_back("--maxNumCores=" + std::to_string(maxNumCores));
    if (stackSize != 0) options.push_back("--stackSize=" + std::to_string(stackSize));
    if (disableLoadEstimation) options.push_back("--disableLoadEstimation");
    return options;
}

// Returns false if the runtime is not running.
inline bool readSettings() {
    arachne_metrics metrics;
    if (arachne_get_metrics(&metrics, sizeof metrics) != 0) return false;
    minNumCores = static_cast<uint32_t>(metrics.min_cores);
    maxNumCores = static_cast<uint32_t>(metrics.max_cores);
    stackSize = static_cast<int>(metrics.stack_bytes);
    return true;
}

}  // namespace detail

// Starts the runtime, and takes its options out of the command line, as arachne_init() does. It does
// nothing if the runtime is running.
//
// If it fails, it writes the cause to the error stream and throws std::system_error. In a program
// that is built without exceptions, it aborts.
inline void init(int* argc = nullptr, const char** argv = nullptr) {
    const bool hasLine = argc != nullptr && argv != nullptr && *argc > 0;
    const std::vector<std::string> settings = detail::settingsAsOptions();
    std::vector<const char*> line(1, hasLine ? argv[0] : "");
    for (const std::string& setting : settings) line.push_back(setting.c_str());
    if (hasLine) line.insert(line.end(), argv + 1, argv + *argc);

    int count = static_cast<int>(line.size());
    if (arachne_init(&count, line.data()) == 0) {
        detail::readSettings();
        if (!hasLine) return;
        std::copy_n(line.begin(), *argc, argv);
        *argc = count;
        return;
    }
    const int error = errno;
    if (error == EALREADY && detail::readSettings()) return;
#ifdef __cpp_exceptions
    throw std::system_error(error, std::generic_category(), "Arachne::init");
#else
    abort();
#endif
}

// For the usual type of main's argv. As a template, it does not compete for a null pointer.
template <class Char, class = typename std::enable_if<std::is_same<Char, char>::value>::type>
void init(int* argc, Char** argv) {
    init(argc, const_cast<const char**>(argv));
}

// As arachne_shutdown().
inline void shutDown() { arachne_shutdown(); }

// As arachne_wait_termination().
inline void waitForTermination() { arachne_wait_termination(); }

}  // namespace Arachne

#endif

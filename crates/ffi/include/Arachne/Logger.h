// What the library writes to its error stream.
#ifndef ARACHNE_LOGGER_H
#define ARACHNE_LOGGER_H

#include "detail/locks.h"

namespace Arachne {

// Programs often have macros with these names.
#pragma push_macro("VERBOSE")
#pragma push_macro("DEBUG")
#pragma push_macro("NOTICE")
#pragma push_macro("WARNING")
#pragma push_macro("ERROR")
#undef VERBOSE
#undef DEBUG
#undef NOTICE
#undef WARNING
#undef ERROR
enum LogLevel { VERBOSE, DEBUG, NOTICE, WARNING, ERROR, SILENT };
#pragma pop_macro("VERBOSE")
#pragma pop_macro("DEBUG")
#pragma pop_macro("NOTICE")
#pragma pop_macro("WARNING")
#pragma pop_macro("ERROR")

struct Logger {
    // The library writes only warnings and errors. SILENT stops both, and any other level lets both through.
    static void setLogLevel(LogLevel level) {
        detail::isSilent() = level == SILENT;
        arachne_set_errorstream(detail::logStream());
    }
};

// As arachne_set_errorstream().
inline void setErrorStream(FILE* stream) {
    detail::errorStream() = stream;
    arachne_set_errorstream(detail::logStream());
}

}  // namespace Arachne

#endif

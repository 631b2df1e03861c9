// The C++ side of the benchmark.
#include <Arachne/Arachne.h>

#include "sampler.h"

static void arriveWith(int number, void* pointer) {
    arrive(pointer);
    if (number != 7 || pointer != samples) abort();
}

static void* measure(void* kind) {
    const std::string name = static_cast<char*>(kind);
    if (name == "create") {
        HAND_OFFS(!Arachne::createThread(arriveWith, 7, samples));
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

// Settings, and starting threads.
#include <array>
#include <memory>

#include "check.hh"

// Programs for the original declare it again.
namespace Arachne {
extern bool disableLoadEstimation;
}

CASE(the_command_line_overrides_the_settings_and_keeps_the_rest) {
    char program[] = "p", size[] = "--stackSize=2M", own[] = "-v";
    char* argv[] = {program, size, own, nullptr};
    int argc = 3;
    Arachne::minNumCores = Arachne::maxNumCores = 1;
    Arachne::stackSize = 1 << 18;
    Arachne::disableLoadEstimation = true;
    Arachne::init(&argc, argv);
    CHECK(argc == 2 && argv[0] == program && argv[1] == own && argv[2] == nullptr);
    CHECK(Arachne::stackSize == 2 << 20 && Arachne::maxNumCores == 1 && Arachne::minNumCores == 1);
    Arachne::init(nullptr, nullptr);
}

CASE(a_failed_init_throws_and_a_failed_create_destroys_the_closure) {
    const auto witness = std::make_shared<int>();
    int error = 0;
    Arachne::setErrorStream(nullptr);
    CHECK(!Arachne::createThread([witness] {}) && errno == ENXIO);
    CHECK(witness.use_count() == 1);
    Arachne::stackSize = 5;
    try {
        Arachne::init();
    } catch (const std::system_error& failure) {
        error = failure.code().value();
    }
    Arachne::stackSize = 0;
    Arachne::init();
    CHECK(error == EINVAL && Arachne::maxNumCores > 0 && !Arachne::createThreadOnCore(-1u, [] {}));
}

struct Account {
    int balance;
    void add(int amount) { balance += amount; }
};

static void addOwned(std::unique_ptr<int> amount, Account& account) { account.add(*amount); }
static void addToCopy(int& copy, Account* account) { account->add(++copy); }

CASE(any_callable_and_arguments_reach_the_thread) {
    Account account = {0};
    std::array<int, 1000> large;
    const auto shared = std::make_shared<int>(1000);
    int amount = 99;
    large.fill(10000);
    initTwoCores();
    Arachne::join(Arachne::createThread(&Account::add, &account, 1));
    Arachne::join(Arachne::createThreadOnCore(0, addOwned, std::unique_ptr<int>(new int(10)), std::ref(account)));
    Arachne::join(Arachne::createThread(addToCopy, amount, &account));
    Arachne::join(Arachne::createThreadWithClass(1, [shared, &account] { account.add(*shared); }));
    Arachne::join(Arachne::createThread([large, &account](const std::string& text) { account.add(large[text.size()]); },
                                        "text"));
    CHECK(account.balance == 11111 && amount == 99 && shared.use_count() == 1);
}

CASE(an_argument_keeps_its_alignment) {
    struct alignas(256) Aligned {
        char byte;
    };
    init_one_core();
    for (int round = 0; round < 20; round++) {
        const auto check = [](const Aligned& own) {
            const volatile uintptr_t address = reinterpret_cast<uintptr_t>(&own);
            CHECK(address % 256 == 0);
        };
        Arachne::join(Arachne::createThread(check, Aligned()));
    }
}

CASE(slots_are_reused) {
    const auto total = std::make_shared<std::atomic<int>>(0);
    init_one_core();
    for (int sent = 0; sent < 5000;) sent += !!Arachne::createThread([total] { ++*total; });
    while (total.use_count() > 1) Arachne::sleep(MILLISECOND);
    CHECK(*total == 5000);
}

CASE(a_signal_wakes_a_thread_and_shutdown_ends_the_wait) {
    std::atomic<bool> isReady(false);
    Arachne::ThreadId seen;
    initTwoCores();
    const Arachne::ThreadId id = Arachne::createThread([&] {
        while (!isReady) Arachne::block();
        seen = Arachne::getThreadId();
        Arachne::shutDown();
    });
    isReady = true;
    Arachne::signal(id);
    Arachne::waitForTermination();
    CHECK(seen == id && !!id && Arachne::getThreadId() == Arachne::NullThread);
}

CASE(an_idle_core_runs_nothing_until_it_is_made_busy_again) {
    Arachne::Logger::setLogLevel(Arachne::SILENT);
    initTwoCores();
    const Arachne::CorePolicy::CoreList cores = Arachne::getCorePolicy()->getCores(0);
    CHECK(cores.size() == 1 || cores.size() == 2);
    const int last = cores[cores.size() - 1];
    std::atomic<bool> hasRun(false);
    Arachne::join(Arachne::createThreadOnCore(last, [&] {
        Arachne::idleCore(last);
        Arachne::createThreadOnCore(last, [&] { hasRun = true; });
    }));
    usleep(5000);
    CHECK(!hasRun);
    Arachne::unidleCore(last);
    while (!hasRun) usleep(100);
}

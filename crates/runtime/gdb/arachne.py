"""Shows Arachne's threads and tasks in gdb, in a live process or a core file.

    (gdb) source arachne.py
    (gdb) arachne threads [TEXT]
    (gdb) arachne bt TEXT|all

It only reads memory, and needs no debug information. It finds the contexts through the index in
`src/context/debug/debugger.rs`. Paths here are relative to the runtime's crate.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

import gdb
import gdb.unwinder

VERSION = 3  # Must equal `Index::version` in src/context/debug/debugger.rs.
RECORD_BYTES = 128  # The size of a context, and of a worker's debug info.
CHUNK = 512
WORKER_LIMIT = 4096
FIBER_WORDS = 20  # How much of `Parts`, in src/stack/fiber.rs, to read.
ADDRESS = (1 << 48) - 1

# Fields of the state word, from src/context/state.rs.
WAITS, WAITS_FOR_SIGNAL, DONE, ABANDONED = 0b111 << 3, 1 << 3, 1 << 7, 1 << 8
HAS_PARKED = 0b11 << 21  # The flags TASK and STARTED, which only parking writes to the word.
WORKER_SHIFT = 26

# In the order of `Kind` in src/context/debug/origin.rs.
KINDS = ["thread", "task", "blocking job"]
# In the order of `Awaited` in src/context/debug/awaited.rs.
AWAITED = [
    "a condition variable, with mutex {:#x}",
    "a delegate's reply",
    "mutex {:#x}",
    "semaphore or rwlock {:#x}",
    "barrier {:#x}",
    "a message on channel {:#x}",
    "room in channel {:#x}",
    "the end of {:#x}",
    "the threads of its scope",
    "a timer",
    "input on descriptor {}",
    "room in descriptor {}",
]
LOCKS = (2, 3)  # The places there of a mutex, and of a semaphore or rwlock.

STATES = ["running", "runnable", "blocked", "abandoned"]

# A backtrace stops at an ENTRY frame, and skips INTERNAL ones at its inner end. Each pattern also
# matches source files, because gdb shows some functions without their module paths.
ENTRY = re.compile(r"context(::job::|/job\.rs)|stack::fiber::serve|ffi(::|/src/)thread(::|/)create")
INTERNAL = re.compile(
    r"^<?(arachne|arachne_ffi|corosensei|core|std)::|^arachne_\w+$|/rustc/|/corosensei-"
    r"|(crates/|arachne-)(runtime|ffi)[-.\d]*/src/"
)


def read(address: int, length: int) -> bytes:
    return bytes(gdb.selected_inferior().read_memory(address, length))


def words(address: int, count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}Q", read(address, 8 * count))


def text(address: int, length: int) -> str:
    return read(address, min(length, 4096)).decode(errors="replace")


@dataclass
class WorkerDebugInfo:
    """What one worker is running, or one runner that has no worker."""

    work: int
    tid: int
    number: int
    core_plus_one: int
    next_at: int

    def __str__(self) -> str:
        core = f"core {self.core_plus_one - 1}" if self.core_plus_one else "no core"
        return f"worker {self.number}, {core}"


class Context:
    """One thread, task or blocking job."""

    def __init__(self, address: int, raw: bytes, workers: dict[int, WorkerDebugInfo]) -> None:
        self.address = address
        self.bits, self.note, _, self.payload, *_, self.origin, self.name_at = struct.unpack_from(
            "<10Q", raw
        )
        self.kind = KINDS[self.origin >> 49]
        self.worker = next((it for it in workers.values() if it.work & ADDRESS == address), None)
        if self.bits & ABANDONED:
            self.state, self.worker = "abandoned", None
        elif self.worker and not self.bits & WAITS:
            self.state = "running"
        else:
            self.state = "blocked" if self.bits & WAITS else "runnable"
            worker_id = (self.bits >> WORKER_SHIFT) % WORKER_LIMIT
            self.worker = workers.get(worker_id) if self.bits & HAS_PARKED else None

    def name(self) -> str | None:
        if not self.name_at:
            return None
        # An Arc's two counts are followed by the String's length, capacity and pointer. Rust does
        # not fix their order, but sorting them by value gives this one.
        length, _, start = sorted(words(self.name_at + 16, 3))
        return text(start, length) if length else ""

    def awaited(self) -> str:
        if self.bits & WAITS_FOR_SIGNAL:
            return "a signal"
        if self.note >> 62 != 0b11:
            return "a future"
        kind: int = (self.note >> 48) & 0xFF
        # A lock begins with its holder.
        holder = words(self.note & ADDRESS, 1)[0] & ADDRESS if kind in LOCKS else 0
        return AWAITED[kind].format(self.note & ADDRESS) + (
            f"; held by {holder:#x}" if holder else ""
        )

    def site(self) -> str:
        address = self.origin & ADDRESS
        if self.origin >> 48 & 1:
            symbol = str(gdb.execute(f"info symbol {address}", to_string=True))
            return "runs " + (symbol.split(" in ")[0] if " in " in symbol else hex(address))
        file, length, line, column = struct.unpack("<QQII", read(address, 24))
        return f"spawned at {text(file, length)}:{line}:{column}"

    def stack_pointer(self) -> int | None:
        """The saved stack pointer, if this is a thread that has started and is suspended."""
        try:
            _, guard_end, owner, *rest = words(self.payload, FIBER_WORDS)
        except gdb.MemoryError:
            return None
        if self.kind != "thread" or owner != self.address:
            return None
        # corosensei's fields are private. The stack pointer is the lowest address above the guard.
        # A word of padding may be left from another address.
        after_header = rest[8:]
        return min(word for word in after_header if word > guard_end + 0xFF and word % 8 == 0)

    def __str__(self) -> str:
        name = self.name()
        line = f"{self.kind} {self.address:#x} " + ("" if name is None else f'"{name}" ')
        line += self.state + (f" on {self.worker}" if self.worker else "")
        if self.state == "blocked":
            line += f"; waits for {self.awaited()}"
        return f"{line}; {self.site()}"


def contexts() -> Iterator[Context]:
    """The live contexts of every copy of the runtime in the program and its libraries."""
    files = gdb.execute("info files", to_string=True)
    sections = set(re.findall(r"(0x[0-9a-f]+) - (0x[0-9a-f]+) is \.arachne\b", files))
    if not sections or not gdb.selected_inferior().threads():
        raise gdb.GdbError("No process or core file that uses Arachne is loaded.")
    for start, end in sorted(sections):
        for index in range(int(start, 16), int(end, 16), 32):
            yield from contexts_of(index)


def contexts_of(index: int) -> Iterator[Context]:
    version, workers_at, chunks_at, chunk_count = words(index, 4)
    if version != VERSION:
        raise gdb.GdbError("Use the script from the release that the program was built with.")
    raw = read(workers_at, WORKER_LIMIT * RECORD_BYTES)
    every_worker = [WorkerDebugInfo(*fields) for fields in struct.iter_unpack("<5Q88x", raw)]
    runner_at = every_worker[0].next_at
    while runner_at:
        every_worker.append(WorkerDebugInfo(*words(runner_at, 5)))
        runner_at = every_worker[-1].next_at
    workers = {worker_id: worker for worker_id, worker in enumerate(every_worker) if worker.tid}
    for chunk in words(chunks_at, chunk_count) if chunk_count else ():
        raw = read(chunk, CHUNK * RECORD_BYTES)
        for at in range(0, len(raw), RECORD_BYTES):
            bits, origin = struct.unpack_from("<Q56xQ", raw, at)
            if origin and (bits & ABANDONED or not bits & DONE):
                yield Context(chunk + at, raw[at : at + RECORD_BYTES], workers)


@dataclass
class FrameId:
    sp: gdb.Value
    pc: gdb.Value


class PausedThreadUnwinder(gdb.unwinder.Unwinder):
    """Makes gdb unwind a paused thread, by presenting it as the caller of the innermost frame.

    Loading the thread's registers would be simpler, but a core file's cannot be set, and a live
    process's are best left alone.
    """

    def __init__(self) -> None:
        super().__init__("arachne")
        self.stack_pointer: int | None = None
        self.innermost: tuple[int, int] | None = None

    def __call__(self, pending_frame: gdb.PendingFrame) -> gdb.UnwindInfo | None:
        frame = pending_frame
        if self.stack_pointer is None:
            return None
        sp, pc = frame.read_register("sp"), frame.read_register("pc")
        if self.innermost != (int(sp), int(pc)):
            return None
        # gdb stops unwinding if a frame's id is not lower on the stack than its caller's.
        below = gdb.Value(self.stack_pointer).cast(sp.type)
        info = frame.create_unwind_info(FrameId(below, pc))
        for name, value in saved_registers(self.stack_pointer, frame.architecture().name()).items():
            info.add_saved_register(name, gdb.Value(value).cast(frame.read_register(name).type))
        return info


def saved_registers(sp: int, architecture: str) -> dict[str, int]:
    """The registers that a stack switch saved at `sp`, and the stack pointer from before it."""
    first, second, third = words(sp, 3)
    if "aarch64" in architecture:
        return {"x19": first, "x29": second, "pc": third, "x30": third, "sp": sp + 32}
    return {"rip": first, "rbx": second, "rbp": third, "rsp": sp + 24}


def describe_frames(frame: gdb.Frame | None) -> Iterator[str]:
    while frame and frame.pc():
        place = frame.find_sal()
        source = f" at {place.symtab.filename}:{place.line}" if place.symtab else ""
        line = re.sub(r"::h[0-9a-f]{16}$", "", frame.name() or hex(frame.pc())) + source
        if ENTRY.search(line):
            return
        yield line
        frame = frame.older()


def print_frames(lines: list[str]) -> None:
    for depth, line in enumerate(lines):
        print(f"#{depth:<3} {line}")
    if not lines:
        print("It has no frame of its own, or its stack is missing from this core file.")


def print_paused_stack(stack_pointer: int) -> None:
    real = gdb.newest_frame()
    UNWINDER.innermost = (int(real.read_register("sp")), int(real.read_register("pc")))
    UNWINDER.stack_pointer = stack_pointer
    try:
        gdb.invalidate_cached_frames()
        frame: gdb.Frame | None = gdb.newest_frame()
        while frame and frame.type() == gdb.INLINE_FRAME:
            frame = frame.older()
        lines = list(describe_frames(frame.older() if frame else None))
        # Of the runtime's frames between the thread's own code and the switch, show only the
        # outermost, which is the call that the thread made.
        first_own = next((at for at, line in enumerate(lines) if not INTERNAL.search(line)), 0)
        print_frames(lines[max(first_own - 1, 0) :])
    finally:
        UNWINDER.stack_pointer = None
        gdb.invalidate_cached_frames()


def print_running_stack(tid: int) -> None:
    selected = gdb.selected_thread()
    try:
        next(it for it in gdb.selected_inferior().threads() if it.ptid[1] == tid).switch()
        print_frames(list(describe_frames(gdb.newest_frame())))
    except StopIteration:
        print(f"It is on kernel thread {tid}, as the process's own PID namespace numbers them.")
    finally:
        selected.switch()


def choose(argument: str) -> list[Context]:
    """The contexts with this name or address or, if none, those whose line has this text."""
    wanted = argument.strip()
    every = sorted(contexts(), key=lambda it: (STATES.index(it.state), it.site()))
    exact = [it for it in every if wanted in ("", "all", it.name(), hex(it.address))]
    chosen = exact or [it for it in every if wanted in str(it)]
    if wanted and not chosen:
        raise gdb.GdbError(f'No line of "arachne threads" has "{wanted}".')
    return chosen


class Threads(gdb.Command):
    """Lists Arachne's threads and tasks.
    Usage: arachne threads [TEXT]
    TEXT is a name, an address, or any part of a line."""

    def invoke(self, argument: str, from_tty: bool) -> None:
        for context in choose(argument):
            print(context)


class Backtrace(gdb.Command):
    """Prints the stacks of Arachne's threads.
    Usage: arachne bt TEXT|all
    TEXT is a name, an address, or any part of a line of "arachne threads"."""

    def invoke(self, argument: str, from_tty: bool) -> None:
        if not argument.strip():
            raise gdb.GdbError("Usage: arachne bt TEXT|all")
        for context in choose(argument):
            print(f"\n{context}")
            if context.state == "running" and context.worker:
                print_running_stack(context.worker.tid)
            elif stack_pointer := context.stack_pointer():
                print_paused_stack(stack_pointer)
            else:
                print("It has no stack of its own.")


class Prefix(gdb.Command):
    """Commands for programs that use Arachne."""


UNWINDER = PausedThreadUnwinder()
gdb.unwinder.register_unwinder(None, UNWINDER, replace=True)
Prefix("arachne", gdb.COMMAND_STACK, gdb.COMPLETE_NONE, True)
Threads("arachne threads", gdb.COMMAND_STACK)
Backtrace("arachne bt", gdb.COMMAND_STACK)

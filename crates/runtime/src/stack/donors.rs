//! A runtime's idle fibers for independent threads. Each runs on the stack of a donor of its own.
//!
//! One kernel thread, the pool's *supplier*, makes them ahead of need, returns the memory of their stacks,
//! and retires those that stay unused. So a donor inherits nothing from a worker, and no worker waits for
//! a destructor.

mod maker;
mod supplier;

use std::collections::VecDeque;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, OnceLock, mpsc};
use std::time::Duration;
use std::{io, mem, thread};

use supplier::Supplier;

use super::fiber::Fiber;
use super::{GuardSize, StackSize};
use crate::Error;
use crate::sys::atomics::{Locked, lock};
use crate::sys::clock::{self, MILLISECOND, NEVER, Nanos};
use crate::sys::donor;
use crate::sys::threads::ThreadFactory;

/// A fiber that has been idle for this long gives back the pages that its threads have touched.
const CLEAN_AFTER: Nanos = 100 * MILLISECOND;
/// A surplus fiber is retired after this long. A burst that comes again sooner does not pay for new ones.
const KEEP_ALIVE: Nanos = 5_000 * MILLISECOND;
/// The idle fibers to aim for: half as many as are in use, within these bounds.
const RESERVE: std::ops::RangeInclusive<usize> = 4..=256;
/// After the kernel has refused a donor, it is not asked again for this long.
const REFUSAL_HOLDS_FOR: Nanos = MILLISECOND;

pub(crate) struct DonorPool {
    state: Mutex<State>,
    supplier_is_needed: Condvar,
    stock_has_changed: Condvar,
    threads: Arc<ThreadFactory>,
    guard: GuardSize,
    /// Whether its fibers suspend only through the slow path.
    uses_slow_path: bool,
    /// Whether workers borrow the donors' thread pointers, once the supplier has found out.
    lends: OnceLock<bool>,
    /// A bit for each size of which it has made a fiber.
    sizes_made: AtomicU32,
}

#[derive(Default)]
struct State {
    stocks: [Stock; StackSize::COUNT],
    /// Fibers that no other thread may use.
    spent: Vec<Fiber>,
    /// Disconnects when the supplier has retired every fiber that has come back. `None` until it starts.
    supplier: Option<mpsc::Receiver<()>>,
    /// When the supplier will next look, without being woken. It is zero while the supplier is awake.
    supplier_wakes_at: Nanos,
    is_closed: bool,
    has_supplier_exited: bool,
}

/// The fibers of one stack size.
#[derive(Default)]
struct Stock {
    /// In order of preference, and indexed by [`list_for`]. Each fiber has the time at which it became
    /// idle, and the latest is at the back.
    lists: [VecDeque<(Fiber, Nanos)>; 4],
    /// How many exist, idle or not.
    made: usize,
    is_running_low: bool,
    /// How many callers wait for one.
    waiting: usize,
    refusal: Option<(Shortage, Nanos)>,
}

/// What the kernel has refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shortage {
    Stacks,
    /// With the error number.
    KernelThreads(i32),
}

impl Shortage {
    fn of_threads(error: &io::Error) -> Shortage {
        Shortage::KernelThreads(error.raw_os_error().unwrap_or(libc::EAGAIN))
    }
}

impl From<Shortage> for Error {
    fn from(shortage: Shortage) -> Error {
        match shortage {
            Shortage::Stacks => Error::StacksExhausted,
            Shortage::KernelThreads(errno) => {
                Error::os("make a thread's thread-locals")(io::Error::from_raw_os_error(errno))
            }
        }
    }
}

/// Live donors come first, since every call works on them. A *dirty* stack has pages to give back.
const fn list_for(is_live: bool, is_dirty: bool) -> usize {
    2 * !is_live as usize + !is_dirty as usize
}

impl Stock {
    fn idle(&self) -> usize {
        self.lists.iter().map(VecDeque::len).sum()
    }

    fn reserve(&self) -> usize {
        ((self.made - self.idle()) / 2).clamp(*RESERVE.start(), *RESERVE.end())
    }

    fn pop(&mut self) -> Option<Fiber> {
        self.lists.iter_mut().find_map(VecDeque::pop_back).map(|(fiber, _)| fiber)
    }
}

impl DonorPool {
    pub(crate) fn new(
        threads: Arc<ThreadFactory>,
        guard: GuardSize,
        uses_slow_path: bool,
    ) -> Arc<DonorPool> {
        donor::look_for_foreign_rseq();
        let (state, supplier_is_needed, stock_has_changed, lends, sizes_made) = Default::default();
        Arc::new(DonorPool {
            state,
            supplier_is_needed,
            stock_has_changed,
            threads,
            guard,
            uses_slow_path,
            lends,
            sizes_made,
        })
    }

    /// Whether its threads can run on any kernel thread. Ask only once it has provided a fiber.
    pub(crate) fn lends(&self) -> bool {
        self.lends.get() == Some(&true)
    }

    /// Appends from one to `most` fibers to `taken`, the best last. If none is idle, it waits for the supplier
    /// to make some.
    pub(super) fn take(
        self: &Arc<Self>,
        size: StackSize,
        most: usize,
        taken: &mut Vec<Fiber>,
    ) -> Result<(), Shortage> {
        let (mut state, asked_at) = (lock(&self.state), clock::now());
        self.start_supplier(&mut state)?;
        loop {
            let is_closed = state.is_closed;
            let stock = &mut state.stocks[size.index()];
            // Leaving half keeps one worker from holding what another then has to wait for.
            let count = stock.idle().div_ceil(2).min(most);
            let start = taken.len();
            taken.extend((0..count).map_while(|_| stock.pop()));
            taken[start..].reverse();
            let refusal = stock.refusal.filter(|&(_, at)| at + REFUSAL_HOLDS_FOR > asked_at);
            if refusal.is_none() && stock.idle() < stock.reserve() / 2 && !stock.is_running_low {
                stock.is_running_low = true;
                self.supplier_is_needed.notify_one();
            }
            match refusal {
                _ if count > 0 => return Ok(()),
                _ if is_closed => return Err(Shortage::Stacks),
                Some((shortage, _)) => return Err(shortage),
                None => {}
            }
            stock.waiting += 1;
            (state, _) = state.wait(&self.stock_has_changed, Duration::MAX);
            state.stocks[size.index()].waiting -= 1;
        }
    }

    fn start_supplier(self: &Arc<Self>, state: &mut Locked<'_, State>) -> Result<(), Shortage> {
        if state.supplier.is_none() && !state.is_closed {
            let (pool, (running, has_ended)) = (Arc::clone(self), mpsc::channel());
            // Donors inherit the name.
            let builder = thread::Builder::new().name("arachne-donor".to_owned());
            let main = move || (Supplier::new(pool).run(), drop(running));
            self.threads.spawn(builder, main).map_err(|error| Shortage::of_threads(&error))?;
            state.supplier = Some(has_ended);
        }
        Ok(())
    }

    /// Makes sure that a fiber of `size` exists. A thread that needs one can then expect to get it, if only
    /// when another thread ends.
    pub(crate) fn provide(self: &Arc<Self>, size: StackSize) -> Result<(), Shortage> {
        if !self.has_made(size) {
            let mut first = Vec::new();
            self.take(size, 1, &mut first)?;
            self.put_as(false, first);
        }
        Ok(())
    }

    /// Whether it has ever made a fiber of `size`. It then keeps at least one.
    pub(crate) fn has_made(&self, size: StackSize) -> bool {
        self.sizes_made.load(Relaxed) >> size.index() & 1 != 0
    }

    pub(crate) fn put(self: &Arc<Self>, fibers: impl IntoIterator<Item = Fiber>) {
        self.put_as(true, fibers);
    }

    fn put_as(self: &Arc<Self>, is_dirty: bool, fibers: impl IntoIterator<Item = Fiber>) {
        let (mut state, now) = (lock(&self.state), clock::now());
        let (mut due, mut is_awaited) = (NEVER, false);
        for fiber in fibers {
            let stock = &mut state.stocks[fiber.size().index()];
            if fiber.is_spent() {
                stock.made -= 1;
                state.spent.push(fiber);
                due = now;
            } else {
                stock.lists[list_for(fiber.has_live_donor(), is_dirty)].push_back((fiber, now));
                is_awaited |= stock.waiting > 0;
                due = due.min(if is_dirty { now + CLEAN_AFTER } else { NEVER });
            }
        }
        if is_awaited {
            self.stock_has_changed.notify_all();
        }
        if mem::take(&mut state.has_supplier_exited) {
            // A worker that was stuck at shutdown has ended at last. If this fails, its fibers leak.
            let pool = Arc::clone(self);
            let builder = thread::Builder::new().name("arachne-donor".to_owned());
            let _ = self.threads.spawn(builder, move || Supplier::new(pool).run());
        } else if due < state.supplier_wakes_at || state.is_closed {
            state.supplier_wakes_at = 0;
            self.supplier_is_needed.notify_one();
        }
    }

    /// Retires every idle fiber, and waits for the destructors of their thread-locals until `deadline`.
    pub(crate) fn close(&self, deadline: Nanos) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        let supplier = state.supplier.take();
        drop(state);
        self.supplier_is_needed.notify_one();
        self.stock_has_changed.notify_all();
        if let Some(supplier) = supplier {
            let _ = supplier.recv_timeout(clock::until(deadline).unwrap_or(Duration::MAX));
        }
    }
}

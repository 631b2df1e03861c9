//! The loop of the kernel thread that looks after a [`DonorPool`]. It works in short steps, without the
//! pool's lock, and the most urgent comes first.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{array, mem};

use nix::sys::signal::SigSet;

use super::maker::{Maker, Retiring};
use super::{CLEAN_AFTER, DonorPool, KEEP_ALIVE, Shortage, State, Stock, list_for};
use crate::stack::StackSize;
use crate::stack::fiber::Fiber;
use crate::sys::atomics::{Locked, lock};
use crate::sys::clock::{self, MILLISECOND, NEVER, Nanos};
use crate::sys::heap::{self, Shrink};

/// The most fibers in one step.
const BATCH: usize = 64;
/// How long a step waits for destructors. One may wait for a thread that has yet to get its donor.
const PATIENCE: Nanos = 5 * MILLISECOND;

pub(super) struct Supplier {
    pool: Arc<DonorPool>,
    maker: Maker,
    /// Donors whose destructors are slow, or for which the kernel has refused a thread.
    lingering: Vec<Retiring>,
    /// When those are next looked at, and how long the wait after that is. It doubles each time.
    retry_at: Nanos,
    retry_period: Nanos,
}

enum Step {
    Make(StackSize, usize),
    Clean(Vec<(Fiber, Nanos)>),
    Retire(Vec<Fiber>),
}

impl Supplier {
    pub(super) fn new(pool: Arc<DonorPool>) -> Supplier {
        // Donors inherit this (T1).
        let _ = SigSet::all().thread_block();
        let maker = Maker::new(&pool);
        Supplier { pool, maker, lingering: Vec::new(), retry_at: NEVER, retry_period: PATIENCE }
    }

    pub(super) fn run(mut self) {
        while let Some(step) = self.await_step() {
            match step {
                Step::Make(size, count) => self.make(size, count),
                Step::Clean(fibers) => self.clean(fibers),
                Step::Retire(fibers) => self.retire(fibers),
            }
        }
    }

    /// Returns `None` once the pool is closed and empty.
    fn await_step(&mut self) -> Option<Step> {
        let pool = Arc::clone(&self.pool);
        let mut state = lock(&pool.state);
        let mut has_tidied = false;
        loop {
            let now = clock::now();
            state.supplier_wakes_at = 0;
            let due = match next_step(&mut state, now) {
                Ok(step) => return Some(step),
                Err(_) if self.retry_at <= now => return Some(Step::Retire(Vec::new())),
                Err(due) => due.min(self.retry_at),
            };
            if !mem::replace(&mut has_tidied, true) {
                state = self.tidy(&pool, state);
                continue;
            } else if state.is_closed && self.lingering.is_empty() {
                state.has_supplier_exited = true;
                return None;
            }
            state.supplier_wakes_at = due;
            let timeout = clock::until(due).unwrap_or(Duration::MAX);
            (state, _) = state.wait(&pool.supplier_is_needed, timeout);
        }
    }

    /// Gives the kernel the memory that retirements have freed.
    fn tidy<'a>(&self, pool: &'a DonorPool, mut state: Locked<'a, State>) -> Locked<'a, State> {
        state.stocks.iter_mut().flat_map(|stock| &mut stock.lists).for_each(Shrink::shrink);
        drop(state);
        if self.maker.free_stacks() && heap::needs_trim() {
            heap::trim();
        }
        lock(&pool.state)
    }

    fn make(&mut self, size: StackSize, count: usize) {
        let mut made = self.maker.make(size, count);
        if made.is_err() && self.retire_others(size) {
            made = self.maker.make(size, count);
        }
        let (mut state, now) = (lock(&self.pool.state), clock::now());
        let stock = &mut state.stocks[size.index()];
        stock.refusal = made.as_ref().err().map(|&shortage: &Shortage| (shortage, now));
        for fiber in made.unwrap_or_default() {
            self.pool.sizes_made.fetch_or(1 << size.index(), Relaxed);
            stock.made += 1;
            stock.lists[list_for(fiber.has_live_donor(), false)].push_back((fiber, now));
        }
        stock.is_running_low = stock.refusal.is_none() && stock.idle() < stock.reserve();
        self.pool.stock_has_changed.notify_all();
    }

    /// Idle fibers of other sizes may hold the addresses or the kernel threads that a waiting caller needs.
    /// Returns whether there were any.
    fn retire_others(&mut self, size: StackSize) -> bool {
        let (mut state, mut others) = (lock(&self.pool.state), Vec::new());
        if state.stocks[size.index()].waiting > 0 {
            for (stock, _) in
                state.stocks.iter_mut().zip(StackSize::all()).filter(|it| it.1 != size)
            {
                // One stays, so that a thread that has been accepted can still run.
                others.extend(take_oldest(stock, NEVER, stock.made.saturating_sub(1)));
            }
        }
        drop(state);
        let has_any = !others.is_empty();
        self.retire(others);
        self.maker.free_stacks();
        has_any
    }

    fn clean(&self, mut fibers: Vec<(Fiber, Nanos)>) {
        fibers.iter_mut().for_each(|(fiber, _)| fiber.discard_deep_pages());
        let mut state = lock(&self.pool.state);
        for (fiber, since) in fibers {
            let stock = &mut state.stocks[fiber.size().index()];
            stock.lists[list_for(fiber.has_live_donor(), false)].push_back((fiber, since));
        }
        self.pool.stock_has_changed.notify_all();
    }

    fn retire(&mut self, fibers: Vec<Fiber>) {
        let mut retiring: Vec<_> = fibers.into_iter().map(Retiring::new).collect();
        let is_retry = self.retry_at <= clock::now();
        if is_retry {
            retiring.append(&mut self.lingering);
        }
        retiring.iter_mut().for_each(Retiring::release);
        let deadline = clock::now() + PATIENCE;
        self.lingering.extend(retiring.into_iter().filter_map(|it| it.join(deadline).err()));
        if self.lingering.is_empty() {
            (self.retry_at, self.retry_period) = (NEVER, PATIENCE);
        } else if is_retry || self.retry_at == NEVER {
            self.retry_at = clock::now().saturating_add(self.retry_period);
            self.retry_period = self.retry_period.saturating_mul(2);
        }
    }
}

/// Takes the work for the most urgent step that is due, or else returns when one will be.
fn next_step(state: &mut State, now: Nanos) -> Result<Step, Nanos> {
    let State { stocks, spent, is_closed, .. } = state;
    if *is_closed {
        let idle = stocks.iter_mut().flat_map(|stock| take_oldest(stock, NEVER, BATCH));
        let all: Vec<_> = spent.drain(..).chain(idle).collect();
        return if all.is_empty() { Err(NEVER) } else { Ok(Step::Retire(all)) };
    }
    let low = stocks.iter().zip(StackSize::all()).filter(|(stock, _)| stock.is_running_low);
    if let Some((stock, size)) = low.min_by_key(|(stock, _)| (stock.idle(), stock.made)) {
        // The first is made alone, since its caller is waiting, and it may be all that a program needs.
        let wanted = if stock.made == 0 { 1 } else { stock.reserve().saturating_sub(stock.idle()) };
        return Ok(Step::Make(size, wanted.clamp(1, BATCH)));
    } else if !spent.is_empty() {
        return Ok(Step::Retire(mem::take(spent)));
    }
    let mut due = NEVER;
    for stock in stocks.iter_mut() {
        for is_live in [true, false] {
            let list = &mut stock.lists[list_for(is_live, true)];
            let count = list.iter().take(BATCH).take_while(|it| it.1 + CLEAN_AFTER <= now).count();
            if count > 0 {
                return Ok(Step::Clean(list.drain(..count).collect()));
            }
            due = due.min(list.front().map_or(NEVER, |(_, since)| since + CLEAN_AFTER));
        }
    }
    for stock in stocks.iter_mut().filter(|stock| stock.idle() > stock.reserve()) {
        let surplus = (stock.idle() - stock.reserve()).min(BATCH);
        let expired = now.checked_sub(KEEP_ALIVE).map(|before| take_oldest(stock, before, surplus));
        if let Some(expired) = expired.filter(|fibers| !fibers.is_empty()) {
            return Ok(Step::Retire(expired));
        }
        let oldest: [_; 4] = array::from_fn(|at| stock.lists[at].front().map(|it| it.1));
        due = oldest.into_iter().flatten().map(|since| since + KEEP_ALIVE).fold(due, Nanos::min);
    }
    Err(due)
}

/// Removes up to `most` fibers that have been idle since `before`, the least useful first.
fn take_oldest(stock: &mut Stock, before: Nanos, most: usize) -> Vec<Fiber> {
    let mut taken = Vec::new();
    for list in stock.lists.iter_mut().rev() {
        let count = list.iter().take(most - taken.len()).take_while(|it| it.1 <= before).count();
        taken.extend(list.drain(..count).map(|(fiber, _)| fiber));
    }
    stock.made -= taken.len();
    taken
}

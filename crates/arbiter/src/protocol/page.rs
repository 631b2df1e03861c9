//! The memory that a client shares with the daemon. Each word has one writing side, and each value
//! fits in one word, so the two sides need no lock.
//!
//! ```text
//!  the client writes
//!    rings          how many times it has signalled the doorbell
//!    requests       the number of cores that it wants at each priority
//!    ranks[slot]    which of its threads should get the next core
//!    replies[cpu]   that it releases a granted CPU, or which thread should have it
//!
//!  the daemon writes
//!    acknowledged   the last ring that it handled, and the number of cores then allocated
//!    may_boost      that the client's threads are boosted while they hold cores
//!    news[slot]     a number that changes when that thread should read the orders
//!    orders[cpu]    that a CPU is granted, to which thread, and whether it must be released
//! ```
//!
//! A client can overwrite any word, the daemon's included. So the daemon reads only the client's
//! half, checks what it reads, and keeps its own state in private memory.

// Without the daemon, the half of this module that only it uses is dead code.
#![cfg_attr(not(feature = "daemon"), allow(dead_code))]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::{Slot, request};
use crate::sys::SharedWords;
use crate::{CpuList, Priority};

// Offsets into the page, in words.
const RINGS: usize = 0;
const REQUESTS: usize = 8;
const RANKS: usize = 64;
const REPLIES: usize = RANKS + Slot::LIMIT;
const ACKNOWLEDGED: usize = REPLIES + CpuList::LIMIT;
const MAY_BOOST: usize = ACKNOWLEDGED + 1;
const NEWS: usize = ACKNOWLEDGED + 64;
const ORDERS: usize = NEWS + Slot::LIMIT;
const WORDS: usize = ORDERS + CpuList::LIMIT;

/// What the daemon writes about a CPU that it has granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Order {
    /// Differs from grant to grant, so that a reply to an old grant cannot end a new one. It is
    /// never zero, which in the page means no grant.
    pub(crate) serial: u32,
    /// The thread that is pinned there.
    pub(crate) slot: Option<Slot>,
    pub(crate) must_release: bool,
}

/// What the client writes about a granted CPU: that it releases it, or which thread should have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reply {
    pub(crate) serial: u32,
    /// The thread that should be pinned there.
    pub(crate) slot: Option<Slot>,
    pub(crate) is_released: bool,
}

fn pack(serial: u32, slot: Option<Slot>, flag: bool) -> u64 {
    u64::from(serial) << 32
        | u64::from(flag) << 16
        | u64::from(slot.map_or(u16::MAX, |slot| slot.0))
}

fn unpack(word: u64) -> Option<(u32, Option<Slot>, bool)> {
    (word >> 32 != 0).then(|| ((word >> 32) as u32, Slot::new(word as u16), word >> 16 & 1 != 0))
}

pub(crate) struct Page(SharedWords);

impl Page {
    /// Creates a page, and the file to send to the client. The file is sealed, because if the
    /// client could shrink it, the daemon's next access would fault.
    pub(crate) fn create() -> io::Result<(Page, OwnedFd)> {
        let file =
            memfd_create(c"arachne-arbiter", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        nix::unistd::ftruncate(&file, (WORDS * size_of::<u64>()) as i64)?;
        fcntl(
            &file,
            FcntlArg::F_ADD_SEALS(
                SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL,
            ),
        )?;
        Ok((Page::open(file.as_fd())?, file))
    }

    pub(crate) fn open(file: BorrowedFd<'_>) -> io::Result<Page> {
        SharedWords::map(file, WORDS).map(Page)
    }

    #[inline]
    fn word(&self, index: usize) -> &AtomicU64 {
        &self.0.words()[index]
    }

    pub(crate) fn rings(&self) -> u32 {
        self.word(RINGS).load(Acquire) as u32
    }

    pub(crate) fn count_ring(&self) {
        self.word(RINGS).fetch_add(1, AcqRel);
    }

    pub(crate) fn requests(&self) -> [usize; Priority::COUNT] {
        request::unpack(self.word(REQUESTS).load(Acquire))
    }

    /// Sets the number of cores wanted at each priority. Returns whether that is a change.
    pub(crate) fn set_requests(&self, cores: [usize; Priority::COUNT]) -> bool {
        let word = request::pack(cores);
        self.word(REQUESTS).swap(word, AcqRel) != word
    }

    /// The next core goes to the highest-ranked thread that has none. Rank zero gets no core.
    pub(crate) fn rank(&self, slot: Slot) -> u32 {
        self.word(RANKS + usize::from(slot.0)).load(Acquire) as u32
    }

    pub(crate) fn set_rank(&self, slot: Slot, rank: u32) {
        self.word(RANKS + usize::from(slot.0)).store(rank.into(), Release);
    }

    pub(crate) fn reply(&self, cpu: usize) -> Option<Reply> {
        let (serial, slot, is_released) = unpack(self.word(REPLIES + cpu).load(Acquire))?;
        Some(Reply { serial, slot, is_released })
    }

    pub(crate) fn set_reply(&self, cpu: usize, reply: Reply) {
        self.word(REPLIES + cpu).store(pack(reply.serial, reply.slot, reply.is_released), Release);
    }

    /// The value of [`rings`](Self::rings) that the daemon last handled, and how many cores it
    /// intends the client to have.
    pub(crate) fn acknowledged(&self) -> (u32, usize) {
        let word = self.word(ACKNOWLEDGED).load(Acquire);
        ((word >> 32) as u32, word as u32 as usize)
    }

    pub(crate) fn set_acknowledged(&self, rings: u32, allotted: usize) {
        self.word(ACKNOWLEDGED).store(u64::from(rings) << 32 | allotted as u64, Release);
    }

    pub(crate) fn may_boost(&self) -> bool {
        self.word(MAY_BOOST).load(Acquire) != 0
    }

    pub(crate) fn set_may_boost(&self, may_boost: bool) {
        self.word(MAY_BOOST).store(may_boost.into(), Release);
    }

    #[inline]
    pub(crate) fn news(&self, slot: Slot) -> u64 {
        self.word(NEWS + usize::from(slot.0)).load(Acquire)
    }

    pub(crate) fn set_news(&self, slot: Slot, news_version: u64) {
        self.word(NEWS + usize::from(slot.0)).store(news_version, Release);
    }

    #[inline]
    pub(crate) fn order(&self, cpu: usize) -> Option<Order> {
        let (serial, slot, must_release) = unpack(self.word(ORDERS + cpu).load(Acquire))?;
        Some(Order { serial, slot, must_release })
    }

    pub(crate) fn set_order(&self, cpu: usize, order: Option<Order>) {
        let word = order.map_or(0, |order| pack(order.serial, order.slot, order.must_release));
        self.word(ORDERS + cpu).store(word, Release);
    }

    /// Overwrites the request, a rank, a reply or any word at all, as `area` chooses.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn overwrite(&self, area: u8, index: usize, word: u64) {
        let index = match area % 4 {
            0 => REQUESTS,
            1 => RANKS + index % Slot::LIMIT,
            2 => REPLIES + index % CpuList::LIMIT,
            _ => index % WORDS,
        };
        self.word(index).store(word, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_read_whole_while_two_threads_change_it() {
        let (page, _) = Page::create().unwrap();
        let requests = [[3, 0, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0, 5]];
        assert!(page.set_requests(requests[0]) && !page.set_requests(requests[0]));
        std::thread::scope(|scope| {
            for cores in requests {
                let (page, requests) = (&page, &requests);
                scope.spawn(move || {
                    for _ in 0..20_000 {
                        page.set_requests(cores);
                        assert!(requests.contains(&page.requests()));
                    }
                });
            }
        });
    }
}

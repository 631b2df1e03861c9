//! A worker's copy of the layout, and the rare events that it must act on between turns: a new layout, a
//! request to ask for a core, and news from the arbiter.

use std::iter;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arachne_arbiter::internal::Watch;
use arachne_policy::Class;

use super::{Callback, Worker};
use crate::context::{Level, SchedFlags};
use crate::sched::{ClassSet, Layout, Phase};
use crate::sys::pin_mark;

/// The last layout that a worker loaded, and copies of what its hot paths need from that.
#[derive(Default)]
pub(crate) struct LayoutCache {
    layout: Arc<Layout>,
    version: u64,
    /// The runtime is running and no worker is short of stacks, so a spawn cannot fail.
    pub(crate) accepts_spawns: bool,
    /// Some worker has a thread that is waiting for a stack.
    pub(super) is_short_of_stacks: bool,
    pub(crate) has_core: bool,
    /// It takes from the shared queue.
    pub(super) takes_shared: bool,
    is_lent: bool,
    pub(super) classes: Classes,
}

/// What one worker does with the work of each class.
#[derive(Clone, Copy, Default)]
pub(super) struct Classes {
    /// The classes whose movable work it runs.
    pub(super) serves: ClassSet,
    background: ClassSet,
    /// Those whose priority is low or high.
    pub(super) prioritised: ClassSet,
    /// It runs work that has one of these flags, whatever the class.
    always: SchedFlags,
}

impl Classes {
    /// Whether this worker may run such work, or must send it to one that serves its class.
    pub(super) fn belongs_here(self, flags: SchedFlags) -> bool {
        flags.has(self.always) || self.serves.contains(flags.class())
    }

    pub(super) fn is_background(self, flags: SchedFlags) -> bool {
        self.background.contains(flags.class())
    }

    /// Whether such work goes to this worker's ready queue.
    pub(super) fn is_ready_here(self, flags: SchedFlags) -> bool {
        self.belongs_here(flags) && !self.is_background(flags)
    }

    /// The level of work that is not background work. Its own priority comes before its class's.
    pub(super) fn level_of(self, flags: SchedFlags) -> Level {
        match flags.level() {
            Level::Normal if self.prioritised.contains(flags.class()) => Level::High,
            own => own,
        }
    }
}

impl Deref for LayoutCache {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        &self.layout
    }
}

#[derive(Default)]
pub(super) struct Updates {
    /// The version and the classes of the last layout that an upkeep acted on. The cached
    /// layout can be newer, because a spawn refreshes that in the middle of a turn.
    layout_version: u64,
    served: ClassSet,
    /// The runtime has no core for shared work but could get one, so this worker should ask as soon
    /// as it has work of normal priority.
    needs_first_core: bool,
    arbiter: Option<Watch>,
}

impl Worker {
    #[inline]
    pub(crate) fn refresh_layout(&mut self) {
        if self.scheduler.layout_version() != self.layout.version {
            self.load_layout();
        }
    }

    #[cold]
    pub(super) fn load_layout(&mut self) {
        // The version comes first, so that any change during this call causes another load.
        let (version, layout) = (self.scheduler.layout_version(), self.scheduler.layout());
        let (own, is_short_of_stacks) =
            (layout.assignment(self.id), self.scheduler.is_short_of_stacks());
        let (is_lent, serves) = own.map(|own| (own.is_lent, own.serves)).unwrap_or_default();
        self.outbox.set_layout(&layout);
        self.ready.set_stays_mixed(!layout.high_priority.is_empty());
        self.layout = LayoutCache {
            version,
            is_lent,
            accepts_spawns: self.scheduler.is_in(Phase::Running) && !is_short_of_stacks,
            is_short_of_stacks,
            has_core: own.is_some_and(|own| own.core.is_some()),
            takes_shared: serves.contains(Class::NORMAL),
            classes: Classes {
                serves,
                background: layout.background,
                prioritised: layout.background.union(layout.high_priority),
                always: if is_lent {
                    SchedFlags::NONE
                } else {
                    SchedFlags::BOUND | SchedFlags::SPREAD
                },
            },
            layout,
        };
    }

    pub(super) fn has_updates(&self) -> bool {
        self.scheduler.layout_version() != self.updates.layout_version
            || self.shared.should_request_core.load(Relaxed)
            || self.updates.arbiter.as_ref().is_some_and(Watch::has_news)
    }

    #[cold]
    pub(super) fn apply_updates(&mut self) {
        if self.shared.should_request_core.swap(false, Relaxed) {
            self.callbacks.push(Callback::RequestCore);
        }
        self.refresh_layout();
        let (layout, updates) = (&self.layout, &mut self.updates);
        updates.layout_version = layout.version;
        updates.needs_first_core =
            !layout.has_core && layout.core_requester.is_some() && !layout.has_open_core();
        // A watch remembers what it has seen, so it is replaced only by a different one.
        let watch = layout.assignment(self.id).and_then(|own| own.watch.as_ref());
        if updates.arbiter.as_ref() != watch {
            updates.arbiter = watch.cloned();
            // The runtime may have joined since this runner started.
            pin_mark::set_on_caller();
        }
        if updates.arbiter.as_mut().is_some_and(Watch::take_news) {
            self.callbacks.push(Callback::PollArbiter);
        }
        self.trace = self.scheduler.recording_of(&self.shared);
        self.share_stacks_if_short();
        self.send_on_what_has_lost_its_place();
    }

    fn send_on_what_has_lost_its_place(&mut self) {
        let serves = self.layout.classes.serves;
        let has_lost_a_class = !serves.covers(std::mem::replace(&mut self.updates.served, serves));
        let (ready, background) = (&mut self.ready, &mut self.background);
        let doubtful: Vec<_> = if self.layout.is_lent {
            self.callbacks.push(Callback::AnswerLoan { layout_version: self.layout.version });
            iter::from_fn(|| ready.pop().or_else(|| background.pop())).collect()
        } else if has_lost_a_class {
            iter::from_fn(|| ready.pop_movable().or_else(|| background.pop_movable())).collect()
        } else {
            return;
        };
        for runnable in doubtful.into_iter().chain(self.yielded.take()) {
            self.admit(runnable);
        }
    }

    /// Call it when the worker has work of normal priority.
    #[inline]
    pub(super) fn request_first_core(&mut self) {
        if self.updates.needs_first_core {
            self.updates.needs_first_core = false;
            self.callbacks.push(Callback::RequestCore);
        }
    }
}

//! The order in which programs at one priority are offered cores: round robin among users, and
//! round robin among each user's programs.

/// What came of offering a program one core.
pub(super) enum Outcome {
    /// It took a core, and stays in the rotation.
    WantsMore,
    /// It took its last core, and leaves the rotation.
    Satisfied,
    /// It could take no core, and leaves the rotation. The offer passes to its user's next program.
    NothingFits,
}

#[derive(Default)]
pub(super) struct RoundRobin {
    /// Pairs of user and program, sorted.
    entries: Vec<(usize, usize)>,
    /// By entry: the index of the same user's next entry. Each user's entries form a ring.
    next: Vec<usize>,
    /// For each user still in the rotation: the entry before the next to be offered a core.
    /// Unlinking an entry needs the one before it.
    users: Vec<usize>,
}

impl RoundRobin {
    pub(super) fn fill(&mut self, entries: impl Iterator<Item = (usize, usize)>) {
        self.entries.clear();
        self.entries.extend(entries);
        self.entries.sort_unstable();
        self.next.clear();
        for programs in self.entries.chunk_by(|a, b| a.0 == b.0) {
            let first = self.next.len();
            self.next.extend((first + 1..first + programs.len()).chain([first]));
            self.users.push(self.next.len() - 1);
        }
    }

    /// Calls `offer_core` with one program after another, until all have left the rotation.
    #[inline(always)]
    pub(super) fn run(&mut self, mut offer_core: impl FnMut(usize) -> Outcome) {
        let RoundRobin { entries, next, users } = self;
        while !users.is_empty() {
            users.retain_mut(|before| {
                loop {
                    let entry = next[*before];
                    match offer_core(entries[entry].1) {
                        Outcome::WantsMore => *before = entry,
                        _ if entry == *before => return false,
                        Outcome::Satisfied => next[*before] = next[entry],
                        Outcome::NothingFits => {
                            next[*before] = next[entry];
                            continue;
                        }
                    }
                    return true;
                }
            });
        }
    }
}

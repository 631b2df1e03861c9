//! The order of turns within one priority: users in rotation, and each user's programs in rotation.

/// How a program's turn went.
pub(super) enum Outcome {
    WantsMore,
    Satisfied,
    /// It leaves, and the turn passes to its user's next program.
    NothingFits,
}

#[derive(Default)]
pub(super) struct RoundRobin {
    /// A user and a program, sorted.
    entries: Vec<(usize, usize)>,
    /// Links each user's entries in a ring.
    next: Vec<usize>,
    /// For each user: the entry before the one whose turn it is.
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

    /// Gives turns until every program has left.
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

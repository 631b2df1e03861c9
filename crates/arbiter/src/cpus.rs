//! Sets of CPUs, and the kernel's syntax for them.

use std::ops::{BitAnd, BitOr, Sub};
use std::str::FromStr;
use std::{array, fmt};

/// A set of numbers below `64 * WORDS`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Bits<const WORDS: usize>(pub(crate) [u64; WORDS]);

impl<const WORDS: usize> Bits<WORDS> {
    pub(crate) const EMPTY: Self = Bits([0; WORDS]);

    #[inline]
    pub(crate) fn insert(&mut self, bit: usize) {
        self.0[bit / 64] |= 1 << (bit % 64);
    }

    #[inline]
    pub(crate) fn remove(&mut self, bit: usize) {
        self.0[bit / 64] &= !(1 << (bit % 64));
    }

    #[inline]
    pub(crate) fn contains(&self, bit: usize) -> bool {
        self.0.get(bit / 64).is_some_and(|word| word >> (bit % 64) & 1 != 0)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.iter().filter(|&&word| word != 0).map(|word| word.count_ones() as usize).sum()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().fold(0, |any, word| any | word) == 0
    }

    #[inline]
    pub(crate) fn first(&self) -> Option<usize> {
        let at = self.0.iter().position(|&word| word != 0)?;
        Some(at * 64 + self.0[at].trailing_zeros() as usize)
    }

    #[inline]
    pub(crate) fn iter(mut self) -> impl Iterator<Item = usize> + Clone {
        let mut at = 0;
        std::iter::from_fn(move || {
            while *self.0.get(at)? == 0 {
                at += 1;
            }
            let bit = self.0[at].trailing_zeros() as usize;
            self.0[at] &= self.0[at] - 1;
            Some(at * 64 + bit)
        })
    }
}

impl<const WORDS: usize> FromIterator<usize> for Bits<WORDS> {
    fn from_iter<I: IntoIterator<Item = usize>>(bits: I) -> Self {
        let mut set = Self::EMPTY;
        bits.into_iter().for_each(|bit| set.insert(bit));
        set
    }
}

/// A set of CPU numbers, which are below 1,024.
///
/// It parses from and prints as the kernel's list syntax, such as `0-3,8`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CpuList(pub(crate) Bits<16>);

macro_rules! set_operators {
    ($($operator:ident $method:ident |$left:ident, $right:ident| $word:expr;)*) => {$(
        impl<const WORDS: usize> $operator for Bits<WORDS> {
            type Output = Self;

            #[inline]
            fn $method(self, other: Self) -> Self {
                Bits(array::from_fn(|at| {
                    let ($left, $right) = (self.0[at], other.0[at]);
                    $word
                }))
            }
        }

        impl $operator for CpuList {
            type Output = CpuList;

            fn $method(self, other: CpuList) -> CpuList {
                CpuList(self.0.$method(other.0))
            }
        }
    )*};
}

set_operators! {
    BitAnd bitand |left, right| left & right;
    BitOr bitor |left, right| left | right;
    Sub sub |left, right| left & !right;
}

impl CpuList {
    pub(crate) const LIMIT: usize = 1024;
    /// No CPU.
    pub const EMPTY: CpuList = CpuList(Bits::EMPTY);
    /// Every CPU that a machine could have.
    pub const ALL: CpuList = CpuList(Bits([u64::MAX; 16]));

    /// Whether `cpu` is in the set.
    pub fn contains(&self, cpu: usize) -> bool {
        self.0.contains(cpu)
    }

    /// The number of CPUs.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The CPUs, in rising order.
    pub fn iter(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        self.0.iter()
    }

    /// Returns this set, or `fallback` if it is empty.
    #[cfg(feature = "daemon")]
    pub(crate) fn or_else(self, fallback: CpuList) -> CpuList {
        if self.is_empty() { fallback } else { self }
    }

    /// Parses a list in which `N` and `all` refer to the `last` CPU.
    pub(crate) fn parse(text: &str, last: Option<usize>) -> Result<CpuList, ParseCpuListError> {
        // The kernel takes white space as a separator, but people also put it around a dash.
        let tight = text.split('-').map(str::trim).collect::<Vec<_>>().join("-");
        let items =
            tight.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty());
        items.into_iter().try_fold(CpuList::EMPTY, |list, item| {
            let invalid = |reason| ParseCpuListError { item: item.to_owned(), reason };
            Ok(list | parse_item(item, last).map_err(invalid)?)
        })
    }
}

/// Parses `CPU`, `FIRST-LAST` or `FIRST-LAST:USED/GROUP`. The last form takes the first `USED` of
/// every `GROUP` CPUs in the range.
fn parse_item(item: &str, last_cpu: Option<usize>) -> Result<CpuList, &'static str> {
    const SYNTAX: &str = "expected a CPU or a range, as in 0-3,8";
    let number = |text: &str| match (text, last_cpu) {
        ("N", Some(last)) => Ok(last),
        _ if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_digit()) => Err(SYNTAX),
        _ => Ok(text.parse().unwrap_or(usize::MAX)),
    };
    let (range, stride) = item.split_once(':').unwrap_or((item, "1/1"));
    let range = if range.eq_ignore_ascii_case("all") { "0-N" } else { range };
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let (used, group) = stride.split_once('/').ok_or(SYNTAX)?;
    match (number(first)?, number(last)?, number(used)?, number(group)?) {
        (first, last, ..) if first > last => Err("the range runs backwards"),
        (_, CpuList::LIMIT.., ..) => Err("CPU numbers must be below 1024"),
        (.., used, group) if group == 0 || used > group => {
            Err("the stride takes more than its group")
        }
        (first, last, used, group) => {
            Ok((first..=last).filter(|cpu| (cpu - first) % group < used).collect())
        }
    }
}

impl FromStr for CpuList {
    type Err = ParseCpuListError;

    fn from_str(text: &str) -> Result<CpuList, ParseCpuListError> {
        CpuList::parse(text, None)
    }
}

/// Numbers from 1,024 up are left out.
impl FromIterator<usize> for CpuList {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> CpuList {
        CpuList(cpus.into_iter().filter(|&cpu| cpu < CpuList::LIMIT).collect())
    }
}

impl fmt::Display for CpuList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<_> = self.iter().collect();
        let runs = cpus.chunk_by(|cpu, next| cpu + 1 == *next).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.pad(&runs.collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for CpuList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{self}]")
    }
}

/// The part of a CPU list that is wrong, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseCpuListError {
    item: String,
    reason: &'static str,
}

impl fmt::Display for ParseCpuListError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.item, self.reason)
    }
}

impl std::error::Error for ParseCpuListError {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_the_kernels_syntax_as_people_type_it() {
        for (text, expected) in [
            ("0-3,8\n", "0-3,8"),
            (" 5 , 1 - 2,,\r\n", "1-2,5"),
            ("3 4\t007", "3-4,7"),
            ("0-9:2/4", "0-1,4-5,8-9"),
            ("all", "0-5"),
            ("2-N", "2-5"),
            ("63-64,1023", "63-64,1023"),
            ("", ""),
        ] {
            assert_eq!(CpuList::parse(text, Some(5)).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn names_the_item_that_is_wrong() {
        for item in [
            "one",
            "3-1",
            "1-",
            "-1",
            "+1",
            "1024",
            "99999999999999999999",
            "0x3",
            "1;2",
            "0-7:3/2",
            "0-7:1/0",
            "0-7:2",
            "1-2-3",
        ] {
            let error = format!("{item},0").parse::<CpuList>().unwrap_err();
            assert!(error.to_string().starts_with(&format!("{item:?}")), "{error}");
        }
    }
}

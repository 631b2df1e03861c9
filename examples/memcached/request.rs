//! The line with which each request begins.

use std::str::FromStr;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

const LONGEST_KEY: usize = 250;
/// A greater expiry is a Unix time, and not a number of seconds from now.
const LONGEST_RELATIVE: u64 = 30 * 24 * 60 * 60;

/// The line to send in place of an answer.
pub type Refusal = &'static str;
const UNKNOWN: Refusal = "ERROR";
const MALFORMED: Refusal = "CLIENT_ERROR bad command line format";

pub enum Request<'a> {
    /// `expires` is given by `gat` and `gats`.
    Get {
        keys: &'a [&'a [u8]],
        with_version: bool,
        expires: Option<Option<Instant>>,
    },
    /// A value of `length` bytes follows. It must be read even if the rest is refused.
    Store {
        length: usize,
        header: Result<Store<'a>, Refusal>,
    },
    Count {
        key: &'a [u8],
        is_up: bool,
        amount: u64,
    },
    Touch {
        key: &'a [u8],
        expires: Option<Instant>,
    },
    Delete {
        key: &'a [u8],
    },
    Flush {
        time: Instant,
    },
    Stats,
    Verbosity,
    Version,
    Quit,
}

pub struct Store<'a> {
    pub mode: Mode,
    pub key: &'a [u8],
    pub flags: u32,
    pub expires: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Set,
    Add,
    Replace,
    Append,
    Prepend,
    Cas(u64),
}

pub fn words(line: &[u8]) -> Vec<&[u8]> {
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    line.split(|&byte| byte == b' ').filter(|word| !word.is_empty()).collect()
}

/// Takes off a final `noreply`, where it is not a key or a mistake.
pub fn take_noreply(words: &mut Vec<&[u8]>) -> bool {
    let is_there = match words[..] {
        [b"get" | b"gets" | b"gat" | b"gats" | b"stats" | b"version" | b"quit", ..] => false,
        [b"flush_all" | b"verbosity", .., b"noreply"] | [_, _, .., b"noreply"] => true,
        _ => false,
    };
    words.truncate(words.len() - usize::from(is_there));
    is_there
}

pub fn parse<'a>(words: &'a [&'a [u8]]) -> Result<Request<'a>, Refusal> {
    Ok(match *words {
        [verb @ (b"get" | b"gets"), _, ..] => get(verb, &words[1..], None)?,
        [verb @ (b"gat" | b"gats"), time, _, ..] => get(verb, &words[2..], Some(expiry(time)?))?,
        [verb, name, flags, time, length, ref rest @ ..] if is_store(verb) => {
            let header = mode(verb, rest).and_then(|mode| {
                Ok(Store { mode, key: key(name)?, flags: number(flags)?, expires: expiry(time)? })
            });
            Request::Store { length: number::<u32>(length)? as usize, header }
        }
        [verb @ (b"incr" | b"decr"), name, amount] => Request::Count {
            key: key(name)?,
            is_up: verb == b"incr",
            amount: number(amount).or(Err("CLIENT_ERROR invalid numeric delta argument"))?,
        },
        [b"touch", name, time] => Request::Touch { key: key(name)?, expires: expiry(time)? },
        [b"delete", name] | [b"delete", name, b"0"] => Request::Delete { key: key(name)? },
        [b"flush_all"] | [b"flush_all", b"0"] => Request::Flush { time: Instant::now() },
        [b"flush_all", time] => Request::Flush { time: expiry(time)?.ok_or(MALFORMED)? },
        [b"verbosity", level] => number::<u32>(level).map(|_| Request::Verbosity)?,
        [b"stats"] => Request::Stats,
        [b"version"] => Request::Version,
        [b"quit"] => Request::Quit,
        _ => return Err(UNKNOWN),
    })
}

fn get<'a>(
    verb: &[u8],
    keys: &'a [&'a [u8]],
    expires: Option<Option<Instant>>,
) -> Result<Request<'a>, Refusal> {
    keys.iter().try_for_each(|word| key(word).map(drop))?;
    Ok(Request::Get { keys, with_version: verb.ends_with(b"s"), expires })
}

fn is_store(verb: &[u8]) -> bool {
    matches!(verb, b"set" | b"add" | b"replace" | b"append" | b"prepend" | b"cas")
}

fn mode(verb: &[u8], rest: &[&[u8]]) -> Result<Mode, Refusal> {
    Ok(match (verb, rest) {
        (b"set", []) => Mode::Set,
        (b"add", []) => Mode::Add,
        (b"replace", []) => Mode::Replace,
        (b"append", []) => Mode::Append,
        (b"prepend", []) => Mode::Prepend,
        (b"cas", [version]) => Mode::Cas(number(version)?),
        _ => return Err(MALFORMED),
    })
}

fn key(word: &[u8]) -> Result<&[u8], Refusal> {
    if word.len() <= LONGEST_KEY { Ok(word) } else { Err(MALFORMED) }
}

pub fn number<T: FromStr>(word: &[u8]) -> Result<T, Refusal> {
    str::from_utf8(word).ok().and_then(|text| text.parse().ok()).ok_or(MALFORMED)
}

/// Zero is never, and a negative number is now.
fn expiry(word: &[u8]) -> Result<Option<Instant>, Refusal> {
    let left = match u64::try_from(number::<i64>(word)?) {
        Ok(0) => return Ok(None),
        Ok(seconds @ ..=LONGEST_RELATIVE) => Duration::from_secs(seconds),
        Ok(unix_time) => Duration::from_secs(unix_time).saturating_sub(unix_now()),
        Err(_) => Duration::ZERO,
    };
    Ok(Instant::now().checked_add(left))
}

pub fn unix_now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

//! Carries out a request, and writes its reply.

use std::borrow::Cow;
use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::ops::ControlFlow;
use std::sync::Arc;

use crate::cache::{Cache, Counts, Item, LARGEST_VALUE, Shard};
use crate::request::{self, Mode, Refusal, Request, Store};

pub const LONGEST_LINE: usize = 64 << 10;
/// Clients choose their commands by it, so it is the memcached release whose commands these are.
const VERSION: &str = "1.5.3";
const TOO_LARGE: Refusal = "SERVER_ERROR object too large for cache";

/// Reads one request and answers it. After any refusal, the connection is at the next request.
pub fn answer(peer: &mut (impl BufRead + Write), cache: &Cache) -> io::Result<ControlFlow<()>> {
    let Some(line) = read_line(peer)? else {
        return peer.write_all(b"CLIENT_ERROR line too long\r\n").map(ControlFlow::Continue);
    };
    let mut words = request::words(&line);
    let is_quiet = request::take_noreply(&mut words);
    let reply: Cow<str> = match request::parse(&words) {
        Err(refusal) => refusal.into(),
        Ok(Request::Get { keys, with_version, expires }) => {
            for key in keys {
                let item = cache.shard(key).fetch(key, expires);
                item.map_or(Ok(()), |item| write_item(peer, key, &item, with_version))?;
            }
            "END".into()
        }
        Ok(Request::Store { length, header }) => match (header, read_value(peer, length)?) {
            (Ok(header), Ok(value)) => store(&mut cache.shard(header.key), &header, value).into(),
            (Ok(header), Err(TOO_LARGE)) if header.mode == Mode::Set => {
                // The client meant to replace it, so the old value is stale.
                cache.shard(header.key).remove(header.key);
                TOO_LARGE.into()
            }
            (Err(refusal), _) | (_, Err(refusal)) => refusal.into(),
        },
        Ok(Request::Count { key, is_up, amount }) => {
            count(&mut cache.shard(key), key, is_up, amount).map_or_else(Cow::from, Cow::from)
        }
        Ok(Request::Touch { key, expires }) => {
            cache.shard(key).touch(key, expires).map_or("NOT_FOUND", |_| "TOUCHED").into()
        }
        Ok(Request::Delete { key }) => {
            if cache.shard(key).remove(key) { "DELETED" } else { "NOT_FOUND" }.into()
        }
        Ok(Request::Flush { time }) => {
            cache.flush_at(time);
            "OK".into()
        }
        Ok(Request::Stats) => write_stats(peer, cache).map(|()| "END")?.into(),
        Ok(Request::Verbosity) => "OK".into(),
        Ok(Request::Version) => format!("VERSION {VERSION}").into(),
        Ok(Request::Quit) => return Ok(ControlFlow::Break(())),
    };
    if !is_quiet {
        write!(peer, "{reply}\r\n")?;
    }
    Ok(ControlFlow::Continue(()))
}

/// Passes over a line that is too long.
fn read_line(peer: &mut impl BufRead) -> io::Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    let length = peer.take(LONGEST_LINE as u64).read_until(b'\n', &mut line)?;
    match line.pop() {
        Some(b'\n') => Ok(Some(line)),
        _ if length == LONGEST_LINE => peer.skip_until(b'\n').map(|_| None),
        _ => Err(ErrorKind::UnexpectedEof.into()),
    }
}

fn read_value(peer: &mut impl BufRead, length: usize) -> io::Result<Result<Arc<[u8]>, Refusal>> {
    let value = if length > LARGEST_VALUE {
        io::copy(&mut peer.take(length as u64), &mut io::sink())?;
        Err(TOO_LARGE)
    } else if let Some(arrived) = peer.fill_buf()?.get(..length) {
        let value = arrived.into();
        peer.consume(length);
        Ok(value)
    } else {
        // It grows as the bytes come, so that a mere claim of a length costs nothing.
        let mut value = Vec::new();
        peer.take(length as u64).read_to_end(&mut value)?;
        Ok(value.into())
    };
    let ends_there = read_line(peer)?.is_some_and(|rest| rest == b"\r");
    Ok(if ends_there { value } else { Err("CLIENT_ERROR bad data chunk") })
}

fn store(shard: &mut Shard, header: &Store, value: Arc<[u8]>) -> &'static str {
    let &Store { mode, key, flags, expires } = header;
    let old = if mode == Mode::Set { None } else { shard.find(key) };
    match (mode, old) {
        (Mode::Add, Some(_)) | (Mode::Replace | Mode::Append | Mode::Prepend, None) => {
            return "NOT_STORED";
        }
        (Mode::Cas(_), None) => return "NOT_FOUND",
        (Mode::Cas(version), Some(old)) if version != old.version => return "EXISTS",
        (Mode::Append | Mode::Prepend, Some(old)) => {
            if old.value.len() + value.len() > LARGEST_VALUE {
                return TOO_LARGE;
            }
            let parts = if mode == Mode::Append { [old.value, value] } else { [value, old.value] };
            shard.store(key, parts.concat().into(), old.flags, old.expires);
        }
        _ => shard.store(key, value, flags, expires),
    }
    "STORED"
}

/// As the protocol has it, counting up wraps and counting down stops at zero.
fn count(shard: &mut Shard, key: &[u8], is_up: bool, amount: u64) -> Result<String, Refusal> {
    let old = shard.find(key).ok_or("NOT_FOUND")?;
    let number: u64 = request::number(old.value.trim_ascii())
        .or(Err("CLIENT_ERROR cannot increment or decrement non-numeric value"))?;
    let text = if is_up { number.wrapping_add(amount) } else { number.saturating_sub(amount) };
    let text = text.to_string();
    shard.store(key, text.as_bytes().into(), old.flags, old.expires);
    Ok(text)
}

fn write_item(
    peer: &mut impl Write,
    key: &[u8],
    item: &Item,
    with_version: bool,
) -> io::Result<()> {
    peer.write_all(b"VALUE ")?;
    peer.write_all(key)?;
    write!(peer, " {} {}", item.flags, item.value.len())?;
    if with_version {
        write!(peer, " {}", item.version)?;
    }
    [b"\r\n", &item.value[..], b"\r\n"].into_iter().try_for_each(|part| peer.write_all(part))
}

fn write_stats(peer: &mut impl Write, cache: &Cache) -> io::Result<()> {
    let shards = cache.counts();
    let sum = |of: fn(&Counts) -> u64| shards.iter().map(|(_, counts)| of(counts)).sum();
    let stats: [(&str, u64); 11] = [
        ("pid", std::process::id().into()),
        ("uptime", cache.uptime().as_secs()),
        ("time", request::unix_now().as_secs()),
        ("cmd_get", sum(|it| it.hits + it.misses)),
        ("get_hits", sum(|it| it.hits)),
        ("get_misses", sum(|it| it.misses)),
        ("curr_items", shards.iter().map(|&(items, _)| items as u64).sum()),
        ("total_items", sum(|it| it.stores)),
        ("evictions", sum(|it| it.evictions)),
        ("bytes", sum(|it| it.bytes as u64)),
        ("limit_maxbytes", cache.limit() as u64),
    ];
    write!(peer, "STAT version {VERSION}\r\n")?;
    stats.into_iter().try_for_each(|(name, value)| write!(peer, "STAT {name} {value}\r\n"))
}

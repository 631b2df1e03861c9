//! Fuzzes the parsers of protocol messages, CPU lists and `--cap` values.

use crate::daemon::caps::{Cap, Caps, Limits};
use crate::protocol::{ClientMessage, DaemonMessage, Slot, VERSION};
use crate::{CpuList, Priority};

/// Reads `bytes` as a message from a client, and as one from the daemon.
pub fn message(bytes: &[u8]) {
    let extended = [bytes, b"a later field"].concat();
    if let Some(question) = ClientMessage::decode(bytes) {
        let encoded = question.encode();
        assert_eq!(ClientMessage::decode(&encoded).as_ref(), Some(&question));
        assert_eq!(ClientMessage::decode(&extended).as_ref(), Some(&question));
        assert_eq!(ClientMessage::decode(&bytes[..encoded.len() - 1]), None);
        match question {
            ClientMessage::Enroll { slot, .. } | ClientMessage::Leave { slot } => {
                assert!(usize::from(slot.0) < Slot::LIMIT && bytes.starts_with(&encoded));
            }
            ClientMessage::Wrap { .. } => assert!(bytes.starts_with(&encoded)),
            ClientMessage::Incompatible(versions) => assert!(!versions.contains(&VERSION)),
            ClientMessage::Hello(_) | ClientMessage::Status => {
                assert!(bytes[1..].starts_with(b"arachne"))
            }
        }
    }
    if let Some(answer) = DaemonMessage::decode(bytes) {
        let encoded = answer.encode();
        assert_eq!(DaemonMessage::decode(&encoded).as_ref(), Some(&answer));
        match answer {
            DaemonMessage::Refusal(_) if str::from_utf8(bytes).is_err() => {}
            DaemonMessage::Refusal(_) | DaemonMessage::Status(_) => assert_eq!(encoded, bytes),
            DaemonMessage::Welcome { .. } | DaemonMessage::Enrolled => {
                assert!(bytes.starts_with(&encoded));
                assert_eq!(DaemonMessage::decode(&extended), Some(answer));
            }
        }
    }
}

/// Reads `bytes` as a list of CPUs.
pub fn cpu_list(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let plain = text.parse::<CpuList>();
    for last in [None, Some(0), Some(CpuList::LIMIT - 1), Some(CpuList::LIMIT)] {
        let parsed = CpuList::parse(&text, last);
        assert!(plain.is_err() || parsed == plain, "only N and all depend on the last CPU");
        match parsed {
            Ok(list) => {
                assert_eq!(list.to_string().parse(), Ok(list));
                assert_eq!((list.iter().collect(), list.iter().count()), (list, list.len()));
                assert!(list.iter().is_sorted() && list.iter().all(|cpu| cpu < CpuList::LIMIT));
                let longer = CpuList::parse(&format!("{text},7"), last);
                assert_eq!(longer, Ok(list | CpuList::from_iter([7])));
            }
            Err(error) => assert_is_one_line(&error.to_string()),
        }
    }
}

/// Reads `bytes` as a value of `--cap`, on a machine whose only named user is `alice`.
pub fn cap(bytes: &[u8]) {
    let parse = |text: &str| Cap::parse(text, |name| (name == "alice").then_some(1000));
    let cap = match parse(&String::from_utf8_lossy(bytes)) {
        Ok(cap) => cap,
        Err(error) => return assert_is_one_line(&error),
    };
    let Cap { user, limits: limits @ Limits { priority, cores } } = cap;
    assert!(priority.index() < Priority::COUNT);
    let name = user.map_or("*".to_owned(), |uid| uid.to_string());
    assert_eq!(parse(&format!("{name}:priority={priority},cores={cores}")).as_ref(), Ok(&cap));
    let caps = Caps::new(vec![cap]);
    for uid in [0, 1000, user.unwrap_or(1)] {
        let applies = user.map_or(uid != 0, |user| user == uid);
        assert_eq!(caps.limits_of(uid), if applies { limits } else { Limits::NONE });
    }
}

fn assert_is_one_line(error: &str) {
    assert!(!error.is_empty() && !error.contains(char::is_control), "{error:?}");
}

//! The messages on the socket. Numbers are little-endian. A reader ignores what follows the fields
//! that it knows, so a later version may add more.

// Without the daemon, the half of this module that only it uses is dead code.
#![cfg_attr(not(feature = "daemon"), allow(dead_code))]

use std::ops::RangeInclusive;

use super::Slot;
use crate::CpuList;
use crate::cpus::Bits;

pub(crate) const VERSION: u16 = 1;
pub(crate) const MAX_MESSAGE: usize = 16 << 10;
const MAGIC: &[u8] = b"arachne";

/// A message from a client. The first on a connection is `Hello` or `Status`. In every protocol
/// version, that starts with the same twelve bytes: the kind, the magic, and the oldest and newest
/// versions that the client speaks.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ClientMessage {
    Hello(Hello),
    Status,
    /// A `Hello` or `Status` from a client that speaks these versions, and not [`VERSION`].
    Incompatible(RangeInclusive<u16>),
    Enroll {
        slot: Slot,
        thread: i32,
    },
    Leave {
        slot: Slot,
    },
    /// Makes the client a wrapper of this process, which is its user's.
    Wrap {
        program: i32,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Hello {
    pub(crate) no_shared_hypertwins: bool,
    pub(crate) one_numa_node: bool,
    /// It wants no boost while it holds more cores than this. From 63 up, it is sent as `None`.
    pub(crate) most_boosted: Option<u8>,
    pub(crate) allowed: CpuList,
}

/// A message from the daemon.
#[expect(clippy::large_enum_variant, reason = "one at a time is made, and none is kept")]
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum DaemonMessage {
    /// Why the daemon refused. It is encoded alike in every version, so any client can read it.
    Refusal(String),
    Welcome {
        /// The CPUs that the client could be granted.
        grantable: CpuList,
        /// Where the client's threads may run once the daemon has gone.
        allowed: CpuList,
    },
    Enrolled,
    /// Part of a JSON document. An empty part ends it.
    Status(Vec<u8>),
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn short(&mut self) -> Option<u16> {
        self.bytes().map(u16::from_le_bytes)
    }

    fn cpus(&mut self) -> Option<CpuList> {
        let bytes: [u8; 128] = self.bytes()?;
        Some(CpuList(Bits(std::array::from_fn(|word| {
            u64::from_le_bytes(bytes.as_chunks().0[word])
        }))))
    }
}

fn cpu_bytes(cpus: &CpuList) -> Vec<u8> {
    cpus.0.0.iter().flat_map(|word| word.to_le_bytes()).collect()
}

impl ClientMessage {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let opening = |kind: u8, versions: &RangeInclusive<u16>| {
            [&[kind], MAGIC, &versions.start().to_le_bytes(), &versions.end().to_le_bytes()]
                .concat()
        };
        match self {
            ClientMessage::Hello(hello) => {
                let limit = hello.most_boosted.filter(|&it| it < 63).map_or(0, |it| it + 1);
                let flags = u8::from(hello.no_shared_hypertwins)
                    | u8::from(hello.one_numa_node) << 1
                    | limit << 2;
                [opening(1, &(VERSION..=VERSION)), vec![flags], cpu_bytes(&hello.allowed)].concat()
            }
            ClientMessage::Status => opening(2, &(VERSION..=VERSION)),
            ClientMessage::Incompatible(versions) => opening(1, versions),
            ClientMessage::Enroll { slot, thread } => {
                [&[3][..], &slot.0.to_le_bytes(), &thread.to_le_bytes()].concat()
            }
            ClientMessage::Leave { slot } => [&[4][..], &slot.0.to_le_bytes()].concat(),
            ClientMessage::Wrap { program } => [&[5][..], &program.to_le_bytes()].concat(),
        }
    }

    pub(crate) fn decode(message: &[u8]) -> Option<ClientMessage> {
        let mut reader = Reader(message);
        let [kind] = reader.bytes()?;
        if let 1 | 2 = kind {
            reader.0.split_off(..MAGIC.len()).filter(|&magic| magic == MAGIC)?;
            let versions = reader.short()?..=reader.short()?;
            if !versions.contains(&VERSION) {
                return Some(ClientMessage::Incompatible(versions));
            }
        }
        Some(match kind {
            1 => {
                let ([flags], allowed) = (reader.bytes()?, reader.cpus()?);
                ClientMessage::Hello(Hello {
                    no_shared_hypertwins: flags & 1 != 0,
                    one_numa_node: flags & 2 != 0,
                    most_boosted: (flags >> 2).checked_sub(1),
                    allowed,
                })
            }
            2 => ClientMessage::Status,
            3 => ClientMessage::Enroll {
                slot: Slot::new(reader.short()?)?,
                thread: i32::from_le_bytes(reader.bytes()?),
            },
            4 => ClientMessage::Leave { slot: Slot::new(reader.short()?)? },
            5 => ClientMessage::Wrap { program: i32::from_le_bytes(reader.bytes()?) },
            _ => return None,
        })
    }
}

impl DaemonMessage {
    pub(crate) fn encode(&self) -> Vec<u8> {
        match self {
            DaemonMessage::Refusal(reason) => [&[0], reason.as_bytes()].concat(),
            DaemonMessage::Welcome { grantable, allowed } => {
                [&[1][..], &VERSION.to_le_bytes(), &cpu_bytes(grantable), &cpu_bytes(allowed)]
                    .concat()
            }
            DaemonMessage::Enrolled => vec![2],
            DaemonMessage::Status(part) => [&[3], &part[..]].concat(),
        }
    }

    pub(crate) fn decode(message: &[u8]) -> Option<DaemonMessage> {
        let mut reader = Reader(message);
        Some(match reader.bytes()? {
            [0] => DaemonMessage::Refusal(String::from_utf8_lossy(reader.0).into_owned()),
            [1] if reader.short()? == VERSION => {
                DaemonMessage::Welcome { grantable: reader.cpus()?, allowed: reader.cpus()? }
            }
            [2] => DaemonMessage::Enrolled,
            [3] => DaemonMessage::Status(reader.0.to_vec()),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn questions_survive_extra_fields_and_fail_when_cut_short() {
        let hello = Hello {
            most_boosted: None,
            no_shared_hypertwins: false,
            one_numa_node: true,
            allowed: "1,900".parse().unwrap(),
        };
        let slot = Slot(2047);
        for question in [
            ClientMessage::Hello(hello),
            ClientMessage::Status,
            ClientMessage::Incompatible(2..=9),
            ClientMessage::Enroll { slot, thread: 70_000 },
            ClientMessage::Leave { slot },
            ClientMessage::Wrap { program: 70_000 },
        ] {
            let bytes = question.encode();
            assert!(
                (0..bytes.len()).all(|length| ClientMessage::decode(&bytes[..length]).is_none())
            );
            assert_eq!(ClientMessage::decode(&[&bytes[..], b"later"].concat()), Some(question));
        }
        assert_eq!(
            ClientMessage::decode(&ClientMessage::Leave { slot: Slot(2048) }.encode()),
            None
        );
    }

    #[test]
    fn answers_come_back_as_sent() {
        let welcome =
            DaemonMessage::Welcome { grantable: "1".parse().unwrap(), allowed: CpuList::ALL };
        for answer in [
            welcome,
            DaemonMessage::Refusal("no".into()),
            DaemonMessage::Enrolled,
            DaemonMessage::Status(vec![]),
        ] {
            assert_eq!(DaemonMessage::decode(&answer.encode()), Some(answer));
        }
    }
}

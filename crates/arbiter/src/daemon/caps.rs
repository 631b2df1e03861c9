//! The operator's limits on users.

use std::str::FromStr;

use nix::unistd::User;

use crate::{Priority, settings};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Limits {
    /// The highest priority allowed. A request at a higher one is lowered to this.
    pub(super) priority: Priority,
    pub(super) cores: usize,
}

impl Limits {
    pub(super) const NONE: Limits = Limits { priority: Priority::HIGHEST, cores: usize::MAX };
}

/// One `--cap` flag: `USER:priority=P,cores=N`. Either limit may be left out.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Cap {
    /// `None` for `*`.
    pub(super) user: Option<u32>,
    pub(super) limits: Limits,
}

impl FromStr for Cap {
    type Err = String;

    fn from_str(text: &str) -> Result<Cap, String> {
        Cap::parse(text, look_up)
    }
}

fn look_up(name: &str) -> Option<u32> {
    Some(User::from_name(name).ok()??.uid.as_raw())
}

/// Takes a user's name or number.
pub(super) fn parse_user(name: &str) -> Result<u32, String> {
    uid_from(name.trim(), look_up)
}

fn uid_from(name: &str, uid_of: fn(&str) -> Option<u32>) -> Result<u32, String> {
    let uid = name.parse().ok().or_else(|| uid_of(name)).or_else(|| uid_of(&name.to_lowercase()));
    uid.ok_or(format!("there is no user {name:?}"))
}

impl Cap {
    pub(super) fn parse(text: &str, uid_of: fn(&str) -> Option<u32>) -> Result<Cap, String> {
        let (user, list) = text.split_once(':').ok_or("expected USER:priority=P,cores=N")?;
        let user = match user.trim() {
            "*" => None,
            name => Some(uid_from(name, uid_of)?),
        };
        let mut limits = Limits::NONE;
        for setting in settings::trim(list).to_lowercase().split(',') {
            match setting.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
                Some(("priority", value)) => {
                    limits.priority = settings::priority(value)
                        .map_err(|why| format!("priority {value:?}: {why}"))?;
                }
                Some(("cores", "all")) => limits.cores = usize::MAX,
                Some(("cores", value)) => {
                    limits.cores =
                        settings::cores(value).map_err(|why| format!("cores {value:?}: {why}"))?;
                }
                _ => return Err(format!("expected priority=P or cores=N, not {setting:?}")),
            }
        }
        Ok(Cap { user, limits })
    }
}

pub(super) struct Caps(Vec<Cap>);

impl Caps {
    pub(super) fn new(caps: Vec<Cap>) -> Caps {
        Caps(caps)
    }

    /// Returns a user's limits. The `*` caps apply only to users who have none of their own, and
    /// never to root. Where several caps apply, the tightest of each limit counts.
    pub(super) fn limits_of(&self, uid: u32) -> Limits {
        let is_named = uid == 0 || self.0.iter().any(|cap| cap.user == Some(uid));
        let caps = self.0.iter().filter(|cap| cap.user == is_named.then_some(uid));
        caps.fold(Limits::NONE, |so_far, cap| Limits {
            priority: std::cmp::max_by_key(so_far.priority, cap.limits.priority, |priority| {
                priority.level()
            }),
            cores: so_far.cores.min(cap.limits.cores),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cap_is_taken_as_people_type_it() {
        let clean = "*:priority=4,cores=2".parse::<Cap>().unwrap();
        for typed in
            ["*:PRIORITY=4,Cores=2", "*:priority=4,cores=2,", " * : priority = 4 , cores=2, \r"]
        {
            assert_eq!(typed.parse().as_ref(), Ok(&clean), "{typed:?}");
        }
        assert!("*:".parse::<Cap>().is_err() && parse_user(" Root\r") == Ok(0));
    }

    #[test]
    fn a_users_own_caps_replace_the_default_and_root_has_none() {
        let caps = ["*:priority=6,cores=1", "1000: cores = 4", "1000:priority=2"];
        let caps = Caps::new(caps.map(|cap| cap.parse().unwrap()).to_vec());
        let limits = |uid| (caps.limits_of(uid).priority.level(), caps.limits_of(uid).cores);
        assert_eq!([0, 1000, 1001].map(limits), [(0, usize::MAX), (2, 4), (6, 1)]);
    }
}

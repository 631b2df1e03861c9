//! The limits that cgroups put on this process: its CPU quota, and its number of kernel threads.

use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::resource::{Resource, getrlimit};

/// The directories of the cgroups whose quotas limit this process: its own and every ancestor.
#[derive(Debug, Default)]
pub(crate) struct Quota {
    groups: Vec<PathBuf>,
}

impl Quota {
    pub(crate) fn of_this_process() -> Quota {
        Quota::under("cpu")
    }

    fn under(controller: &str) -> Quota {
        let read = |path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        match (read("/proc/self/cgroup"), read("/proc/self/mountinfo")) {
            (Ok(memberships), Ok(mounts)) => Quota::locate(controller, &memberships, &mounts),
            _ => Quota::default(),
        }
    }

    fn locate(controller: &str, memberships: &str, mounts: &str) -> Quota {
        let groups = mounts
            .lines()
            .filter_map(|mount| own_group(controller, mount, memberships))
            .flat_map(|(mount_point, below)| {
                below.ancestors().map(|path| mount_point.join(path)).collect::<Vec<_>>()
            });
        Quota { groups: groups.collect() }
    }

    /// The tightest quota right now, in whole cores, rounded up.
    pub(crate) fn cores(&self) -> Option<usize> {
        self.groups.iter().filter_map(|group| quota_of(group)).min()
    }
}

/// The most kernel threads that this process could have, if it had its user and its cgroup to itself.
pub(crate) fn process_limit() -> usize {
    let of_group =
        |group: &PathBuf| fs::read_to_string(group.join("pids.max")).ok()?.trim().parse().ok();
    let of_user = getrlimit(Resource::RLIMIT_NPROC).map_or(usize::MAX, |(soft, _)| soft as usize);
    Quota::under("pids").groups.iter().filter_map(of_group).fold(of_user, usize::min)
}

/// If this line of `mountinfo` mounts `controller`, returns the mount point and the path of
/// this process's cgroup relative to it. `memberships` is the text of `/proc/self/cgroup`.
fn own_group(controller: &str, mount: &str, memberships: &str) -> Option<(PathBuf, PathBuf)> {
    let (placement, filesystem) = mount.split_once(" - ")?;
    let has_controller = |list: &str| list.split(',').any(|name| name == controller);
    let is_v2 = match filesystem.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => true,
        ["cgroup", _, options, ..] if has_controller(options) => false,
        _ => return None,
    };
    let own = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        (if is_v2 { controllers.is_empty() } else { has_controller(controllers) }).then_some(path)
    })?;
    let mut fields = placement.split(' ').skip(3).map(unescape);
    let (root, mount_point) = (fields.next()?, fields.next()?);
    Some((mount_point.into(), Path::new(own).strip_prefix(root).ok()?.to_owned()))
}

fn unescape(field: &str) -> String {
    field.replace("\\040", " ").replace("\\011", "\t").replace("\\134", "\\")
}

fn quota_of(group: &Path) -> Option<usize> {
    let read = |name| fs::read_to_string(group.join(name)).ok();
    let v1 = || Some(format!("{} {}", read("cpu.cfs_quota_us")?, read("cpu.cfs_period_us")?));
    let text = read("cpu.max").or_else(v1)?;
    // "max" and "-1" mean no quota, and do not parse.
    let mut numbers = text.split_whitespace().map(|field| field.parse::<usize>().ok());
    let (quota, period) = (numbers.next()??, numbers.next()??);
    (period > 0).then(|| quota.div_ceil(period).max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(root: &Path, file: &str, text: &str) {
        let path = root.join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    #[test]
    fn a_fractional_quota_on_an_ancestor_binds_and_may_change() {
        let root = tempfile::tempdir().unwrap();
        write(root.path(), "pod/cpu.max", "250000 100000\n");
        write(root.path(), "pod/app/cpu.max", "max 100000\n");
        write(root.path(), "other/cpu.max", "100000 100000\n");
        let mounts = format!("30 25 0:26 / {} rw - cgroup2 cgroup2 rw\n", root.path().display());
        let quota = Quota::locate("cpu", "0::/pod/app\n", &mounts);
        assert_eq!(quota.cores(), Some(3));
        write(root.path(), "pod/cpu.max", "max 100000\n");
        assert_eq!(quota.cores(), None);
    }

    #[test]
    fn version_1_in_a_container_whose_mount_starts_at_its_own_group() {
        let root = tempfile::Builder::new().prefix("with space").tempdir().unwrap();
        write(root.path(), "cpu.cfs_quota_us", "50000\n");
        write(root.path(), "cpu.cfs_period_us", "100000\n");
        write(root.path(), "app/cpu.cfs_quota_us", "-1\n");
        write(root.path(), "app/cpu.cfs_period_us", "100000\n");
        let point = root.path().display().to_string().replace(' ', "\\040");
        let mounts = format!("1 2 0:3 /box {point} rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n");
        let quota = Quota::locate("cpu", "3:cpuset:/\n2:cpu,cpuacct:/box/app\n", &mounts);
        assert_eq!(quota.cores(), Some(1));
    }
}

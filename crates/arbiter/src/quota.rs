//! The limits that cgroups put on a process: its CPU quota, and its number of kernel threads.

use std::fs;
use std::path::{Path, PathBuf};

/// The directories of the cgroups whose quotas limit a process: its own and every ancestor.
#[derive(Debug, Default)]
pub struct Quota {
    groups: Vec<PathBuf>,
}

impl Quota {
    /// The caller's CPU quota.
    pub fn of_this_process() -> Quota {
        Quota::of("self", "cpu")
    }

    /// `process` is as `/proc` names it. One in a cgroup that the caller cannot see has no quota.
    pub(crate) fn of(process: &str, controller: &str) -> Quota {
        let read =
            |path: &str| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        Quota::locate(
            controller,
            &read(&format!("/proc/{process}/cgroup")),
            &read("/proc/self/mountinfo"),
        )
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

    /// The tightest quota right now, in cores.
    pub fn cores(&self) -> Option<f64> {
        self.groups.iter().filter_map(|group| quota_of(group)).reduce(f64::min)
    }

    /// The most kernel threads that the caller's cgroups allow.
    pub fn most_threads() -> Option<usize> {
        let of_group =
            |group: &PathBuf| fs::read_to_string(group.join("pids.max")).ok()?.trim().parse().ok();
        Quota::of("self", "pids").groups.iter().filter_map(of_group).min()
    }
}

/// If this line of `mountinfo` mounts `controller`, returns the mount point and the path of
/// the process's cgroup relative to it. `memberships` is the text of its `/proc/PID/cgroup`.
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
    let own = Some(own).filter(|path| !path.starts_with("/.."))?;
    let mut fields = placement.split(' ').skip(3).map(unescape);
    let (root, mount_point) = (fields.next()?, fields.next()?);
    Some((mount_point.into(), Path::new(own).strip_prefix(root).ok()?.to_owned()))
}

fn unescape(field: &str) -> String {
    field.replace("\\040", " ").replace("\\011", "\t").replace("\\134", "\\")
}

fn quota_of(group: &Path) -> Option<f64> {
    let read = |name| fs::read_to_string(group.join(name)).ok();
    let v1 = || Some(format!("{} {}", read("cpu.cfs_quota_us")?, read("cpu.cfs_period_us")?));
    let text = read("cpu.max").or_else(v1)?;
    // "max" and "-1" mean no quota, and do not parse.
    let mut numbers = text.split_whitespace().map(|field| field.parse::<usize>().ok());
    let (quota, period) = (numbers.next()??, numbers.next()??);
    (period > 0).then(|| quota as f64 / period as f64)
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
        assert_eq!(quota.cores(), Some(2.5));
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
        assert_eq!(quota.cores(), Some(0.5));
    }
}

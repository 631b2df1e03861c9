//! A cpuset subtree that is removed on drop. It must be empty by then.

use std::fs;
use std::path::{Path, PathBuf};

use arachne_arbiter::CpuList;

pub struct Subtree(PathBuf);

impl Subtree {
    /// Only where that needs no change to the machine's top-level cgroup.
    pub fn create(cpus: CpuList) -> Option<Subtree> {
        let (v1, v2) = (Path::new("/sys/fs/cgroup/cpuset"), Path::new("/sys/fs/cgroup"));
        let has_v2 = fs::read_to_string(v2.join("cgroup.subtree_control"))
            .is_ok_and(|on| on.contains("cpuset"));
        let top = if has_v2 { v2 } else { v1 };
        let mems = fs::read_to_string(top.join(if has_v2 {
            "cpuset.mems.effective"
        } else {
            "cpuset.mems"
        }))
        .ok()?;
        let path = top.join(format!("arachne-test-{}", std::process::id()));
        fs::create_dir(&path).ok()?;
        let subtree = Subtree(path);
        fs::write(subtree.0.join("cpuset.mems"), mems).unwrap();
        fs::write(subtree.0.join("cpuset.cpus"), cpus.to_string()).unwrap();
        Some(subtree)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn groups(&self) -> Vec<PathBuf> {
        fs::read_dir(&self.0)
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.is_dir())
            .collect()
    }
}

impl Drop for Subtree {
    fn drop(&mut self) {
        self.groups().iter().chain([&self.0]).for_each(|group| _ = fs::remove_dir(group));
    }
}

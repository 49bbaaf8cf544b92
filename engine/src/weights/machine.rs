//! How much memory this machine can spare.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::Budget;
use crate::backend::Info;

/// A device that has a share of the model, with what it may spend.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub machine: Machine,
    pub budget: Budget,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    pub ram: u64,
    /// What other programs leave, if that is known.
    pub available: Option<u64>,
    /// The container's limit.
    pub cgroup: Option<u64>,
    /// What this process already holds.
    pub in_use: u64,
    pub threads: usize,
    pub device: Info,
}

impl Machine {
    pub fn here(device: &Info, threads: usize) -> Self {
        let mut system = System::new();
        system.refresh_memory();
        let in_use = sysinfo::get_current_pid().ok().and_then(|pid| {
            let memory = ProcessRefreshKind::nothing().with_memory();
            system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, memory);
            Some(system.process(pid)?.memory())
        });
        let in_use = in_use.unwrap_or(0);
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self {
            ram: system.total_memory(),
            available: Some(left_by_others(&system) + in_use),
            cgroup: cgroup_limit(Path::new("/sys/fs/cgroup"), &memberships),
            in_use,
            threads,
            device: device.clone(),
        }
    }

    /// Past this, speed falls off a cliff as the system starts to swap. Others have measured that on Macs: with
    /// 64 GiB, 46 GB worked and 52 did not; with 128 GiB, a little over 100 GB ran best.
    pub fn safe_ceiling(&self) -> u64 {
        let for_the_system = (self.ram / 10 * 3).min(30_000_000_000);
        let limits = [self.available.map(|bytes| bytes / 10 * 9), self.cgroup];
        limits.into_iter().flatten().fold(self.ram - for_the_system, u64::min)
    }
}

/// What macOS calls available includes their active memory. Its figure of use is theirs, wired and compressed.
fn left_by_others(system: &System) -> u64 {
    if cfg!(target_vendor = "apple") {
        system.total_memory().saturating_sub(system.used_memory())
    } else {
        system.available_memory()
    }
}

/// The tightest limit on any of our cgroups or their parents, in either version of cgroups.
fn cgroup_limit(root: &Path, memberships: &str) -> Option<u64> {
    let mut limits = Vec::new();
    for line in memberships.lines() {
        let (mount, group, files): (_, _, &[_]) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (root.to_owned(), group, &["memory.max", "memory.high"]),
            [_, names, group] if names.contains("memory") => (root.join(names), group, &["memory.limit_in_bytes"]),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let texts = files.iter().filter_map(|file| fs::read_to_string(mount.join(group).join(file)).ok());
            limits.extend(texts.filter_map(|text| text.trim().parse::<u64>().ok()));
        }
    }
    limits.into_iter().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parents_limit_binds_in_both_versions() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("pod/memory.max", "2000000000\n"),
            ("pod/app/memory.max", "max\n"),
            ("pod/app/memory.high", "5000000000\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/job/memory.limit_in_bytes", "3000000000\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(cgroup_limit(root.path(), "0::/pod/app\n"), Some(2_000_000_000));
        assert_eq!(cgroup_limit(root.path(), "5:cpu:/pod\n4:memory:/job/step\n0::/\n"), Some(3_000_000_000));
        assert_eq!(cgroup_limit(root.path(), "0::/elsewhere\n"), None);
    }
}

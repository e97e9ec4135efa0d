//! The memory limits that the operating system holds this process to.

use std::path::Path;

use rustix::process::{Resource, getrlimit};

/// The lowest limit in bytes, and what sets it.
pub(super) fn detect() -> Option<(u64, &'static str)> {
    let of_process = [(Resource::Data, "the limit on its data size"), (Resource::As, "the limit on its address space")]
        .into_iter()
        .filter_map(|(resource, source)| Some((getrlimit(resource).current?, source)));
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    of_process.chain(of_control_groups(Path::new("/sys/fs/cgroup"), &groups).map(|cap| (cap, "its container"))).min()
}

/// A group is held to the limits of those above it too. In a container the top one is the container's own.
fn of_control_groups(mount: &Path, groups: &str) -> Option<u64> {
    // The first version of control groups writes "no limit" as a number near this.
    const NONE: u64 = 1 << 60;
    let limit_of = |line: &str| {
        let (top, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (mount.to_owned(), "memory.max", group),
            [_, "memory", group] => (mount.join("memory"), "memory.limit_in_bytes", group),
            _ => return None,
        };
        let read = |group: &Path| std::fs::read_to_string(top.join(group).join(file)).ok()?.trim().parse::<u64>().ok();
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(read).min()
    };
    groups.lines().filter_map(limit_of).min().filter(|limit| *limit < NONE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_of_a_group_and_those_above_it_holds() {
        let mount = tempfile::tempdir().unwrap();
        let files = [
            ("pod/memory.max", "1000\n"),
            ("pod/app/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/old/memory.limit_in_bytes", "500\n"),
        ];
        for (file, text) in files {
            std::fs::create_dir_all(mount.path().join(file).parent().unwrap()).unwrap();
            std::fs::write(mount.path().join(file), text).unwrap();
        }
        assert_eq!(of_control_groups(mount.path(), "0::/pod/app\n"), Some(1000));
        assert_eq!(of_control_groups(mount.path(), "3:cpu:/pod\n4:memory:/old\n"), Some(500));
        assert_eq!(of_control_groups(mount.path(), "0::/\n4:memory:/\n"), None);
    }
}

//! Finding the memory limit that the operating system enforces on this process.

use std::path::Path;

use rustix::process::{Resource, getrlimit};

/// Returns the lowest limit in bytes, and a description of what sets it.
pub(super) fn detect() -> Option<(u64, &'static str)> {
    let process_limits =
        [(Resource::Data, "the limit on its data size"), (Resource::As, "the limit on its address space")]
            .into_iter()
            .filter_map(|(resource, source)| Some((getrlimit(resource).current?, source)));
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    process_limits.chain(cgroup_limit(Path::new("/sys/fs/cgroup"), &groups).map(|cap| (cap, "its container"))).min()
}

/// The lowest limit of the process's control groups and of their ancestors, which apply too. In a container, the top
/// group is the container's own. `groups` is the text of `/proc/self/cgroup`.
fn cgroup_limit(mount: &Path, groups: &str) -> Option<u64> {
    // Version 1 of control groups writes "no limit" as a number above this.
    const UNLIMITED: u64 = 1 << 60;
    let limit_of = |line: &str| {
        let (top, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (mount.to_owned(), "memory.max", group),
            [_, "memory", group] => (mount.join("memory"), "memory.limit_in_bytes", group),
            _ => return None,
        };
        let read = |group: &Path| std::fs::read_to_string(top.join(group).join(file)).ok()?.trim().parse::<u64>().ok();
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(read).min()
    };
    groups.lines().filter_map(limit_of).min().filter(|limit| *limit < UNLIMITED)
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
        assert_eq!(cgroup_limit(mount.path(), "0::/pod/app\n"), Some(1000));
        assert_eq!(cgroup_limit(mount.path(), "3:cpu:/pod\n4:memory:/old\n"), Some(500));
        assert_eq!(cgroup_limit(mount.path(), "0::/\n4:memory:/\n"), None);
    }
}

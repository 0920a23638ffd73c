//! How much memory and address space the system lets this process have.

use std::fs;
use std::path::Path;

/// The bytes of the host's memory, or of its container's limit if that is less.
pub(crate) fn memory_bytes() -> usize {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let physical = system_constant(libc::_SC_PHYS_PAGES).zip(system_constant(libc::_SC_PAGESIZE));
    let physical = physical.map_or(4 << 30, |(pages, page)| pages * page);
    cgroup_limit(&groups, Path::new("/sys/fs/cgroup")).map_or(physical, |limit| limit.min(physical))
}

/// The bytes of addresses that the process may still take, if `ulimit -v` limits them.
pub(crate) fn free_address_space() -> Option<usize> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call writes one `rlimit`.
    let status = unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) };
    if status != 0 || limit.rlim_cur == libc::RLIM_INFINITY {
        return None;
    }
    let taken = || {
        let sizes = fs::read_to_string("/proc/self/statm").ok()?;
        let pages: usize = sizes.split(' ').next()?.parse().ok()?;
        Some(pages * system_constant(libc::_SC_PAGESIZE)?)
    };
    Some(usize::try_from(limit.rlim_cur).ok()?.saturating_sub(taken().unwrap_or(0)))
}

fn system_constant(name: i32) -> Option<usize> {
    // SAFETY: `sysconf` only reads a system constant.
    usize::try_from(unsafe { libc::sysconf(name) }).ok()
}

/// The least memory limit of the process's control groups and of their ancestors. `groups` is the text
/// of `/proc/self/cgroup`, and the hierarchies are mounted under `mount`.
///
/// A container may see its own group as the root while `groups` gives the host's path for it. That path
/// then names no folder, and the limit is found at its last ancestor, the root.
fn cgroup_limit(groups: &str, mount: &Path) -> Option<usize> {
    let limit_of = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controllers {
            "" => (mount.to_owned(), "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (mount.join("memory"), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        // Version 2 writes `max` for no limit, and version 1 a huge number.
        let read =
            |group| fs::read_to_string(root.join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(read).min()
    };
    groups.lines().filter_map(limit_of).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit_with(groups: &str, files: &[(&str, &str)]) -> Option<usize> {
        let mount = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = mount.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        cgroup_limit(groups, mount.path())
    }

    #[test]
    fn a_version_2_limit_is_the_smallest_on_the_path_to_the_root() {
        assert_eq!(limit_with("0::/\n", &[("memory.max", "4096\n")]), Some(4096));
        assert_eq!(limit_with("0::/\n", &[("memory.max", "max\n")]), None);
        let nested = [
            ("pod/memory.max", "2048\n"),
            ("pod/app/memory.max", "max\n"),
            ("pod/app/job/memory.max", "8192\n"),
            ("other/memory.max", "1\n"),
        ];
        assert_eq!(limit_with("0::/pod/app/job\n", &nested), Some(2048));
    }

    #[test]
    fn a_version_1_limit_is_found_from_the_host_and_from_inside_a_container() {
        let groups = "5:cpu,cpuacct:/small\n4:memory:/docker/abc\n0::/\n";
        let on_host = [
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/small/memory.limit_in_bytes", "1\n"),
            ("memory/docker/abc/memory.limit_in_bytes", "4096\n"),
        ];
        assert_eq!(limit_with(groups, &on_host), Some(4096));
        assert_eq!(limit_with(groups, &[("memory/memory.limit_in_bytes", "512\n")]), Some(512));
        assert_eq!(limit_with("", &on_host), None);
    }
}

//! How much memory a test may take.

use std::fs;
use std::path::Path;

/// The host's free memory, or the limit of a container or a job if that is lower.
pub fn available() -> Option<usize> {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> Option<usize> {
    let info = fs::read_to_string(root.join("proc/meminfo")).ok()?;
    let line = info.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let free = line.trim_end_matches("kB").trim().parse::<usize>().ok()? * 1024;
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    Some(groups.lines().filter_map(|line| group_limit(root, line)).fold(free, usize::min))
}

/// The lowest limit on the group in a line of `/proc/self/cgroup`, or on any above it.
fn group_limit(root: &Path, line: &str) -> Option<usize> {
    let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
    let (mount, file) = match controllers {
        "" => ("sys/fs/cgroup", "memory.max"),
        _ if controllers.split(',').any(|name| name == "memory") => {
            ("sys/fs/cgroup/memory", "memory.limit_in_bytes")
        }
        _ => return None,
    };
    // A container may have its own group at the mount, and no folder of that name.
    let files = Path::new(group).ancestors().map(|group| root.join(mount).join(group).join(file));
    files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// On a host with 1,024 bytes free, and these files under `/sys/fs/cgroup`.
    fn available_in(groups: &str, limits: &[(&str, &str)]) -> usize {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        write("proc/meminfo", "MemAvailable:   1 kB");
        write("proc/self/cgroup", groups);
        limits.iter().for_each(|(name, text)| write(&format!("sys/fs/cgroup/{name}"), text));
        available_under(root.path()).unwrap()
    }

    #[test]
    fn the_lowest_limit_above_this_process_counts_in_either_version_of_cgroups() {
        assert_eq!(available_in("0::/", &[("memory.max", "max")]), 1024);
        assert_eq!(available_in("0::/", &[("memory.max", "5")]), 5);
        let nested = [("job/memory.max", "6"), ("job/step/memory.max", "9"), ("b/memory.max", "1")];
        assert_eq!(available_in("0::/job/step/task", &nested), 6);
        let groups = "5:cpu:/b\n4:memory:/job\n0::/";
        assert_eq!(available_in(groups, &[("memory/job/memory.limit_in_bytes", "7")]), 7);
        assert_eq!(available_in(groups, &[("memory/memory.limit_in_bytes", "8")]), 8);
    }
}

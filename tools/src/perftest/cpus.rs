//! Choosing CPUs, and pinning threads to them.

use anyhow::{Context, Result, bail};
use rustix::thread::{CpuSet, sched_setaffinity};

/// The CPUs that this thread may use, and can be pinned to.
fn allowed() -> Vec<usize> {
    let all = ucs::topology::binding().into_iter().map(|cpu| cpu as usize);
    all.filter(|&cpu| cpu < CpuSet::MAX_CPU).collect()
}

/// Those, with whole cores before their second threads, package by package.
pub fn best_first() -> Vec<usize> {
    let mut cpus = allowed();
    cpus.sort_by_cached_key(|&cpu| {
        let is_second_thread = topology(cpu, "thread_siblings_list").is_some_and(|it| it != cpu);
        (is_second_thread, topology(cpu, "physical_package_id"))
    });
    cpus
}

/// The first number in one of the kernel's files about `cpu`.
fn topology(cpu: usize, file: &str) -> Option<usize> {
    let text = std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}"));
    text.ok()?.split([',', '-', '\n']).next()?.parse().ok()
}

/// Every other CPU, for side 0 or 1. Both get a lone one.
pub fn share(cpus: &[usize], side: usize) -> Vec<usize> {
    cpus.iter().copied().skip(if cpus.len() > 1 { side } else { 0 }).step_by(2).collect()
}

/// Confines this thread, and those that it goes on to start. No CPUs means any.
pub fn pin(cpus: &[usize]) -> Result<()> {
    if cpus.is_empty() {
        return Ok(());
    }
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    sched_setaffinity(None, &set).with_context(|| format!("cannot pin to the CPUs {cpus:?}"))
}

/// Tries each, since a launcher may have bound this process to fewer than it is allowed.
pub fn check(cpus: &[usize]) -> Result<()> {
    let before = allowed();
    let refused = cpus.iter().find(|&&cpu| !before.contains(&cpu) && pin(&[cpu]).is_err());
    pin(&before)?;
    match refused {
        Some(cpu) => bail!("there is no CPU {cpu} to pin to; this process has {:?}", best_first()),
        None => Ok(()),
    }
}

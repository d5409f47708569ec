//! Debian's MPI and OpenSHMEM libraries over each transport, with programs built on the host.

use crate::launch::{CROWDED, assert_carried};
use crate::protocols::{PATIENCE, over};
use ferrule_test::{Finished, Process, example, in_dist};
use std::process::Command;

const PROGRAMS: [&str; 5] = ["point_to_point", "collectives", "datatypes", "one_sided", "threads"];

/// The fewest whose left and right neighbours differ.
const RANKS: usize = 3;

fn job(launcher: &str, transport: &str) -> Command {
    let mut job = Command::new(in_dist("bin/ferrule"));
    over(transport, &mut job).env("FERRULE_STATS", "y").env("FERRULE_LOG_LEVEL", "info");
    job.args(["run", launcher]);
    job
}

/// Open MPI uses UCP only if it finds the transport among its resources, under UCX's name.
fn open_mpi_job(launcher: &str, transport: &str) -> Command {
    let names = [("rc", "rc_verbs"), ("ud", "ud_verbs"), ("efa", "srd")];
    let (_, name) = names.into_iter().find(|(ours, _)| *ours == transport).unwrap();
    let mut job = job(launcher, transport);
    job.arg("--allow-run-as-root").args(CROWDED).env("OMPI_MCA_opal_common_ucx_tls", name);
    // Each of Open MPI's other networks takes seconds to load here.
    job.envs([("OMPI_MCA_btl", "self"), ("OMPI_MCA_mtl", "^ofi,psm,psm2")]);
    job
}

fn passes(job: &mut Command, program: &str, transport: &str) -> Finished {
    job.args(["-n", &RANKS.to_string()]).arg(example(program));
    let finished = Process::spawn(job).within(PATIENCE).wait().succeeded();
    assert_eq!(finished.stdout.matches("passed").count(), RANKS, "{finished}");
    assert_carried(&finished, RANKS, transport, 10);
    finished
}

fn open_mpi_passes(program: &str, transport: &str) {
    let mut job = open_mpi_job("mpirun.openmpi", transport);
    let finished = passes(&mut job, &format!("openmpi_{program}"), transport);
    assert!(!finished.stderr.contains("stopped reporting"), "its memory hooks work: {finished}");
}

#[test]
fn open_mpi() {
    for transport in ["rc", "ud"] {
        for program in PROGRAMS.into_iter().chain(["ports"]) {
            open_mpi_passes(program, transport);
        }
    }
}

#[test]
fn open_mpi_over_efa() {
    open_mpi_passes("point_to_point", "efa");
}

#[test]
fn openshmem() {
    for transport in ["rc", "ud"] {
        let mut job = open_mpi_job("oshrun", transport);
        // With its memory hooks, Debian's build crashes at exit on UCX too.
        passes(job.args(["--mca", "memory", "^patcher"]), "shmem", transport);
    }
}

#[test]
fn mpich() {
    for transport in ["rc", "ud"] {
        for program in PROGRAMS {
            passes(&mut job("mpirun.mpich", transport), &format!("mpich_{program}"), transport);
        }
    }
}

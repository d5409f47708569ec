//! conda-forge's MPI libraries, mpi4py and UCX headers. `make check-conda` installs them.

mod launch;
#[path = "../abi/layouts.rs"]
mod layouts;

use ferrule_test::{Host, Process};
use launch::{CROWDED, Mpi, TRANSPORTS, assert_carried, programs};
use std::{path::PathBuf, time::Duration};

fn installed(path: &str) -> PathBuf {
    let root = std::env::var_os("CONDA_ENVS").expect("run this through `make check-conda`");
    PathBuf::from(root).join(path)
}

fn library(compiler: &str, launcher: &str, options: &'static [&'static str]) -> Mpi {
    Mpi { compiler: installed(compiler), launcher: installed(launcher), options }
}

#[test]
fn every_size_offset_constant_and_prototype_is_that_of_ucx_1_22() {
    layouts::compare_with(&installed("ompi5/include"), "");
}

#[test]
fn io_demo() {
    launch::io_demo_passes(&installed("ompi5/bin/io_demo"));
}

mod open_mpi {
    use super::*;

    fn open_mpi() -> Mpi {
        library("ompi5/bin/mpicc", "ompi5/bin/mpirun", CROWDED)
    }

    programs!(open_mpi());
    programs!(open_mpi() => ports);

    #[test]
    fn openshmem() {
        library("ompi5/bin/oshcc", "ompi5/bin/oshrun", CROWDED).passes("shmem");
    }

    #[test]
    fn mpi4py() {
        // These fail on UCX too.
        let excluded =
            ["test_spawn", "test_util_dtlib", "TestIntercommCreateFromGroups", "testRevoke"];
        for transport in TRANSPORTS {
            let host = Host::boot();
            let mut job = open_mpi().job(&host, 2, transport);
            job.args([installed("ompi5/bin/python"), installed("mpi4py/test/main.py")]);
            job.args(excluded.iter().flat_map(|test| ["-x", test]));
            let finished =
                Process::spawn(&mut job).within(Duration::from_secs(600)).wait().succeeded();
            // UCX passes 1,976 of these, and hangs in the 78 of `test_util_sync`.
            // The ranks' lines may mix, but each of these is one write.
            for summary in ["Ran 2054 tests", " (skipped=90)"] {
                assert_eq!(finished.stderr.matches(summary).count(), 2, "{finished}");
            }
            assert_carried(&finished, 2, transport, 10_000);
        }
    }
}

mod mpich {
    use super::*;

    fn mpich() -> Mpi {
        library("mpich5/bin/mpicc", "mpich5/bin/mpiexec", &[])
    }

    programs!(mpich());
    programs!(mpich() => ports);
}

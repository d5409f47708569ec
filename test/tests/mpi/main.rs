//! Debian's MPI libraries, and programs built for them, unmodified on Ferrule.

mod launch;

use ferrule_test::{Host, run};
use launch::{CROWDED, Mpi, TRANSPORTS, assert_carried, programs};
use std::fs;

mod open_mpi {
    use super::*;

    fn open_mpi() -> Mpi {
        Mpi {
            compiler: "mpicc.openmpi".into(),
            launcher: "mpirun.openmpi".into(),
            options: CROWDED,
        }
    }

    programs!(open_mpi());

    #[test]
    fn openshmem() {
        // With its memory hooks, Debian's build crashes at exit on UCX too.
        let options = &["--oversubscribe", "--bind-to", "none", "--mca", "memory", "^patcher"];
        Mpi { compiler: "oshcc".into(), launcher: "oshrun".into(), options }.passes("shmem");
    }

    #[test]
    fn netpipe_integrity() {
        let host = Host::boot();
        for transport in TRANSPORTS {
            let mut job = open_mpi().job(&host, 2, transport);
            let finished = run(job.args(["NPopenmpi", "-i", "-n", "5", "-u", "4194304"]));
            assert!(finished.stderr.matches("Integrity check passed").count() > 30, "{finished}");
            assert_carried(&finished, 2, transport, 100);
        }
    }

    #[test]
    fn hpc_challenge() {
        for transport in TRANSPORTS {
            let host = Host::boot();
            // It sizes its problems to this many mebibytes.
            fs::write(host.directory().join("hpccmemf.txt"), "Total=2\n").unwrap();
            let finished = run(open_mpi().job(&host, 4, transport).arg("hpcc"));
            let report = fs::read_to_string(host.directory().join("hpccoutf.txt")).unwrap();
            assert!(report.contains("\nSuccess=1\n"), "{report}");
            assert_carried(&finished, 4, transport, 1000);
        }
    }
}

mod mpich {
    use super::*;

    fn mpich() -> Mpi {
        Mpi { compiler: "mpicc.mpich".into(), launcher: "mpirun.mpich".into(), options: &[] }
    }

    programs!(mpich());

    /// MPICH closes its endpoints and then blocks without progress, so a close must not need the peer.
    #[test]
    fn ends_cleanly_over_tcp_fifty_times() {
        let (host, program) = (Host::boot(), mpich().compile("finalize"));
        for _ in 0..50 {
            assert_carried(&run(mpich().job(&host, 4, "tcp").arg(&program)), 4, "tcp", 3);
        }
    }
}

#[test]
fn io_demo() {
    launch::io_demo_passes("io_demo".as_ref());
}

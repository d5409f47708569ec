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
    programs!(open_mpi() => ports);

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

    /// It reads one value a line, after two lines of title. These are HPL's settings for a matrix
    /// of order 256 on a grid of 2 by 2, which size the other benchmarks too, and none for PTRANS.
    fn hpcc_input() -> String {
        let values = "- - - 8 1 256 1 32 0 1 2 2 16 1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8 - 0 0 0 0";
        values.replace(' ', "\n") + "\n"
    }

    #[test]
    fn hpc_challenge() {
        for transport in TRANSPORTS {
            let host = Host::boot();
            fs::write(host.directory().join("hpccinf.txt"), hpcc_input()).unwrap();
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

    // MPICH 4 has no ports on any UCX.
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

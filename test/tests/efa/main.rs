//! The protocols and whole programs over the `efa` transport, on libfabric's software providers.

#[allow(dead_code, unused)]
#[path = "../mpi/launch.rs"]
mod launch;

use ferrule_test::{Host, Ranks, example, in_dist, run};
use launch::{CROWDED, Mpi, assert_carried};

/// A provider, and how strict a layer it is under.
#[derive(Clone, Copy)]
struct Fabric(&'static str, &'static str);

impl Fabric {
    /// `LIBFABRIC_DIR` names the folder of another libfabric than the system's.
    fn settings(self) -> Vec<(&'static str, String)> {
        let settings = [
            ("UCX_TLS", "efa,self"),
            ("UCX_NET_DEVICES", "lo"),
            ("FERRULE_EFA_PROVIDER", self.0),
            ("FERRULE_EFA_STRICT", self.1),
        ];
        // That folder may hold UCX too.
        let after_ours = |folder| format!("{}:{folder}", in_dist("lib/ferrule").display());
        let library = std::env::var("LIBFABRIC_DIR").map(|it| ("LD_LIBRARY_PATH", after_ours(it)));
        settings.map(|(name, value)| (name, value.into())).into_iter().chain(library).collect()
    }

    fn protocols(self) {
        let host = Host::boot();
        run(host.command(example("api")).envs(self.settings()).env("PING_PONGS", "200"));
    }

    fn parameter_server(self) {
        let host = Host::boot();
        for (servers, workers) in [(1, 1), (2, 3)] {
            let ended = Ranks::new(1 + servers + workers).run(|_| {
                let mut command = host.command(example("parameter_server"));
                command.args([&servers.to_string(), "3", "2"]).envs(self.settings());
                command
            });
            for worker in &ended[1 + servers..] {
                assert!(worker.stdout.contains("verified 2 rounds over efa"), "{worker}");
            }
        }
    }

    fn open_mpi(self) {
        let (compiler, launcher) = ("mpicc.openmpi".into(), "mpirun.openmpi".into());
        let (host, mpi) = (Host::boot(), Mpi { compiler, launcher, options: CROWDED });
        for program in ["openmpi_point_to_point", "openmpi_collectives", "openmpi_one_sided"] {
            let finished =
                run(mpi.job(&host, 3, "efa").envs(self.settings()).arg(example(program)));
            assert_eq!(finished.stdout.matches("passed").count(), 3, "{finished}");
            assert_carried(&finished, 3, "efa", 10);
        }
    }
}

macro_rules! fabrics {
    ($($(#[$mark:meta])? $name:ident: $fabric:expr;)+) => {$(
        mod $name {
            use super::*;

            #[test]
            $(#[$mark])?
            fn protocols() {
                $fabric.protocols();
            }

            #[test]
            $(#[$mark])?
            fn parameter_server() {
                $fabric.parameter_server();
            }

            #[test]
            $(#[$mark])?
            fn open_mpi() {
                $fabric.open_mpi();
            }
        }
    )+};
}

fabrics! {
    tcp: Fabric("tcp", "n");
    net: Fabric("net", "n");
    #[ignore = "it stalls now and then on a busy machine; `make check-long` runs it"]
    udp: Fabric("udp", "n");
    strict: Fabric("tcp", "y");
    strict_with_rdma: Fabric("tcp", "rdma");
}

/// For the fault tests, which start many workers and weigh them. Left to itself, libfabric's
/// layer over `tcp` fills 85 MB for each.
const LEAN: [(&str, &str); 7] = [
    ("SLOWNESS", "16"),
    ("FI_PROVIDER", "tcp"),
    ("FI_OFI_RXM_BUFFER_SIZE", "256"),
    ("FI_OFI_RXM_EAGER_LIMIT", "16384"),
    ("FI_OFI_RXM_MSG_RX_SIZE", "128"),
    ("FI_OFI_RXM_RX_SIZE", "256"),
    ("FI_OFI_RXM_TX_SIZE", "256"),
];

#[test]
fn faults() {
    let (host, settings) = (Host::boot(), Fabric("tcp", "n").settings());
    let mut tests = host.command(example("faults"));
    let finished = run(tests.args(["--ignored", "::efa"]).envs(settings).envs(LEAN));
    assert!(finished.stdout.contains("::efa ... ok"), "{finished}");
}

#[test]
fn c_programs_survive_their_peers() {
    run(Host::boot().command(example("peers")).envs(Fabric("tcp", "n").settings()).envs(LEAN));
}

#[test]
fn libfabric_is_loaded_only_when_it_is_wanted() {
    let host = Host::boot();
    let is_loaded = |settings: Vec<_>| {
        let mut hello = host.command(example("hello"));
        run(hello.env("LD_DEBUG", "files").envs(settings)).stderr.contains("libfabric")
    };
    assert!(is_loaded(Fabric("tcp", "n").settings()));
    assert!(!is_loaded(vec![("UCX_NET_DEVICES", "lo".into())]));
}

//! Runs programs under an MPI library, and proves that Ferrule carried their traffic.

use ferrule_test::{Finished, Host, Program, in_dist, in_workspace, run};
use std::path::{Path, PathBuf};
use std::{collections::BTreeSet, ffi::OsStr, process::Command};

pub const TRANSPORTS: [&str; 2] = ["shm", "tcp"];

/// One installed MPI or OpenSHMEM library.
pub struct Mpi {
    pub compiler: PathBuf,
    pub launcher: PathBuf,
    pub options: &'static [&'static str],
}

/// Lets Open MPI run more ranks than there are cores.
pub const CROWDED: &[&str] = &["--oversubscribe", "--bind-to", "none"];

impl Mpi {
    pub fn compile(&self, source: &str) -> Program {
        let mut compiler = Command::new(&self.compiler);
        compiler.env("OMPI_CC", "cc").env("OSHMEM_CC", "cc").env("MPICH_CC", "cc");
        compiler.arg(in_workspace("test/tests/mpi").join(source).with_extension("c"));
        if let Some(prefix) = self.compiler.parent().and_then(Path::parent) {
            compiler.arg(format!("-Wl,-rpath,{}/lib", prefix.display()));
        }
        Program::compile(&mut compiler)
    }

    /// A command line that still lacks its program.
    pub fn job(&self, host: &Host, ranks: usize, transport: &str) -> Command {
        self.with_options(on_ferrule(host, transport, &self.launcher), ranks)
    }

    fn with_options(&self, mut job: Command, ranks: usize) -> Command {
        job.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
        job.args(self.options).args(["-n", &ranks.to_string()]);
        job
    }

    /// Runs one of this folder's programs on 2 and on 5 ranks, over each transport.
    pub fn passes(&self, source: &str) {
        let (host, program) = (Host::boot(), self.compile(source));
        for (ranks, transport) in [2, 5].into_iter().flat_map(|n| TRANSPORTS.map(|t| (n, t))) {
            let finished = run(self.job(&host, ranks, transport).arg(&program));
            assert_eq!(finished.stdout.matches("passed").count(), ranks, "{finished}");
            assert_carried(&finished, ranks, transport, 10);
        }
    }

    /// The other form: `mpirun ... ferrule run PROGRAM`.
    pub fn passes_with_ferrule_run_inside(&self) {
        let (host, program) = (Host::boot(), self.compile("one_sided"));
        let mut job = self.with_options(counted(host.command(&self.launcher), "shm"), 2);
        let finished = run(job.arg(in_dist("bin/ferrule")).arg("run").arg(&program));
        assert_carried(&finished, 2, "shm", 100);
    }
}

/// `ferrule run PROGRAM`, with message counts, and with one transport between processes.
pub fn on_ferrule(host: &Host, transport: &str, program: impl AsRef<OsStr>) -> Command {
    let mut command = host.command(in_dist("bin/ferrule"));
    command.arg("run").arg(program);
    counted(command, transport)
}

fn counted(mut command: Command, transport: &str) -> Command {
    command.env("FERRULE_STATS", "y");
    command.env("UCX_TLS", format!("{transport},self")).env("UCX_NET_DEVICES", "lo");
    command
}

/// An MPI that does not like its UCX uses another path silently, and the program still passes.
/// So each of `processes` must have counted `least` messages each way on `transport`.
#[track_caller]
pub fn assert_carried(finished: &Finished, processes: usize, transport: &str, least: u64) {
    let busy = finished.stderr.split("ferrule: stats ").skip(1).filter_map(|line| {
        let value = |key| line.split_whitespace().find_map(|pair| pair.strip_prefix(key)).unwrap();
        let enough = |key| value(key).parse::<u64>().unwrap() >= least;
        (value("transport=") == transport && enough("sent=") && enough("received="))
            .then(|| value("pid="))
    });
    assert_eq!(busy.collect::<BTreeSet<_>>().len(), processes, "too little traffic in {finished}");
    for alarm in ["ferrule: error", "ferrule: warning"] {
        assert!(!finished.stderr.contains(alarm), "{finished}");
    }
}

/// One test for each MPI program, under the library that `$mpi` describes.
macro_rules! programs {
    ($mpi:expr) => {
        $crate::launch::programs!($mpi => point_to_point collectives datatypes one_sided threads);

        #[test]
        fn ferrule_run_inside_the_launcher() {
            $mpi.passes_with_ferrule_run_inside();
        }
    };
    ($mpi:expr => $($source:ident)+) => {$(
        #[test]
        fn $source() {
            $mpi.passes(stringify!($source));
        }
    )+};
}
pub(crate) use programs;

/// Runs UCX's `io_demo` as server and client, with tags and then with active messages.
pub fn io_demo_passes(io_demo: &Path) {
    for (transport, api) in TRANSPORTS.into_iter().flat_map(|t| [(t, None), (t, Some("-A"))]) {
        let host = Host::boot();
        let command = || {
            // Connections by socket address begin on TCP.
            let mut command = on_ferrule(&host, &format!("{transport},tcp"), io_demo);
            command.args(["-p", "13337", "-d", "1:300000", "-q"]).args(api);
            command
        };
        let server = ferrule_test::Process::spawn(&mut command());
        server.wait_for_line("started listener");
        let client = run(command().args(["-o", "read,write", "-i", "500", "-w", "8", "127.0.0.1"]));
        assert!(client.stdout.contains("Client exit with status 'OK'"), "{client}");
        assert_carried(&client, 1, transport, 500);
    }
}

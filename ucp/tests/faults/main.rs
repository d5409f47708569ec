//! Real processes that die, stall, flood and run out of things. `docs/failure.md` has the promises.

mod cast;
mod closing;
mod deaths;
mod dump;
mod floods;
mod footprint;
mod host_process;
mod strangers;

use ferrule_test::Process;
use std::process::Command;
use ucp::{Context, Endpoint, Settings, Worker};

/// The settings that all the processes of a test have.
#[derive(Clone)]
struct Scene(Vec<(&'static str, &'static str)>);

impl Scene {
    fn over(transport: &'static str) -> Self {
        Self(vec![("TLS", transport), ("NET_DEVICES", "lo")])
    }

    fn with(&self, name: &'static str, value: &'static str) -> Self {
        Self([&self.0[..], &[(name, value)]].concat())
    }

    fn worker(&self) -> Worker {
        let mut settings = Settings::default();
        for (name, value) in &self.0 {
            settings.set(name, value).unwrap();
        }
        Context::with_settings(&settings).unwrap().worker().unwrap()
    }

    fn spawn(&self, role: fn()) -> Process {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.envs(self.0.iter().map(|(name, value)| (format!("FERRULE_{name}"), value)));
        Process::play(&mut command, role)
    }

    /// Runs a child that does its own checking, and shows what it says.
    #[track_caller]
    fn run(&self, role: fn()) {
        print!("{}", self.spawn(role).wait().succeeded().stdout);
    }

    /// Starts a child that [meets](cast::meet) `worker`.
    fn peer(&self, worker: &Worker, role: fn()) -> (Process, Endpoint) {
        let child = self.spawn(role);
        child.tell(worker.address());
        let endpoint = worker.connect(&cast::address_of(&child)).unwrap();
        (child, endpoint)
    }
}

/// Makes two tests of each function that takes a [`Scene`].
macro_rules! on_each_transport {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            fn shm() {
                super::$test(&crate::Scene::over("shm"));
            }

            #[test]
            fn tcp() {
                super::$test(&crate::Scene::over("tcp"));
            }
        }
    )+};
}
use on_each_transport;

/// A figure of this process's, such as `VmRSS`, in bytes.
fn memory(figure: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(figure)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

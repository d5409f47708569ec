//! Real processes that die, stall, flood and run out of things. `docs/failure.md` has the promises.

mod cast;
mod closing;
mod deaths;
mod dump;
mod floods;
mod footprint;
mod host_process;
mod strangers;
mod timeouts;

use ferrule_test::{Process, scaled};
use std::process::Command;
use ucp::{Context, Endpoint, Settings, Worker};

/// The settings that all the processes of a test have.
#[derive(Clone)]
struct Scene {
    transport: &'static str,
    settings: Vec<(&'static str, String)>,
}

impl Scene {
    fn over(transport: &'static str) -> Self {
        let scene = Self { transport, settings: Vec::new() };
        let device = if scene.is_emulated() { "rxe0:1" } else { "lo" };
        scene.with("TLS", transport).with("NET_DEVICES", device).with("EFA_PROVIDER", "tcp")
    }

    /// Whether it takes the guest of `test/softroce-vm`.
    fn is_emulated(&self) -> bool {
        matches!(self.transport, "rc" | "ud")
    }

    fn with(&self, name: &'static str, value: impl ToString) -> Self {
        Self { settings: [&self.settings[..], &[(name, value.to_string())]].concat(), ..*self }
    }

    /// The default budget for unexpected messages, cut like the floods that it is to hold back.
    fn with_scaled_budget(&self) -> Self {
        self.with("UNEXPECTED_BUDGET", scaled(32 << 20))
    }

    fn worker(&self) -> Worker {
        let mut settings = Settings::default();
        for (name, value) in &self.settings {
            settings.set(name, value).unwrap();
        }
        Context::with_settings(&settings).unwrap().worker().unwrap()
    }

    fn spawn(&self, role: fn()) -> Process {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.envs(self.settings.iter().map(|(name, value)| (format!("FERRULE_{name}"), value)));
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

/// Makes a test for each transport of each function that takes a [`Scene`].
macro_rules! on_each_transport {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            crate::on!($test: shm, tcp);
            #[cfg(feature = "efa")]
            crate::on!($test: efa; ignore = "needs libfabric set up: run `make check-efa`");
            #[cfg(feature = "verbs")]
            crate::on!($test: rc, ud; ignore = "needs a device: run `make check-rdma`");
        }
    )+};
}

macro_rules! on {
    ($test:ident: $($transport:ident),+) => {
        crate::on!($test: $($transport),+; cfg(test));
    };
    ($test:ident: $($transport:ident),+; $attribute:meta) => {$(
        #[test]
        #[$attribute]
        fn $transport() {
            super::$test(&crate::Scene::over(stringify!($transport)));
        }
    )+};
}
use {on, on_each_transport};

/// A figure of this process's, such as `VmRSS`, in bytes.
fn memory(figure: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(figure)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

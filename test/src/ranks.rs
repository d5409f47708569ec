//! The examples, and jobs that have no launcher.

use crate::{Finished, Process};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// An example of `ferrule-ucp`, as Cargo built it in this test's profile.
pub fn example(name: &str) -> PathBuf {
    let test = std::env::current_exe().unwrap();
    let path = test.ancestors().nth(2).unwrap().join("examples").join(name);
    assert!(path.exists(), "{name} is missing: run `cargo build -p ferrule-ucp --examples`");
    path
}

/// Processes that meet at a loopback address of their own, as `RANK` and `MASTER_ADDR` say.
pub struct Ranks {
    size: usize,
    master: Ipv4Addr,
    port: u32,
}

impl Ranks {
    /// A job of `size` ranks.
    pub fn new(size: usize) -> Self {
        // Below the ports that the kernel hands out.
        static NEXT_PORT: AtomicU32 = AtomicU32::new(29_500);
        let master = Ipv4Addr::from(0x7f80_0000 | std::process::id());
        Self { size, master, port: NEXT_PORT.fetch_add(1, Relaxed) }
    }

    /// Where rank 0 listens.
    pub fn master(&self) -> String {
        format!("{}:{}", self.master, self.port)
    }

    /// Starts `command` as `rank`.
    pub fn start(&self, rank: usize, command: &mut Command) -> Process {
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", self.size.to_string());
        command.env("MASTER_ADDR", self.master.to_string());
        Process::spawn(command.env("MASTER_PORT", self.port.to_string()))
    }

    /// Runs every rank, starting with the last, and panics unless all succeed.
    #[track_caller]
    pub fn run(&self, command: impl Fn(usize) -> Command) -> Vec<Finished> {
        let started = (0..self.size).rev().map(|rank| self.start(rank, &mut command(rank)));
        let ended = Vec::from_iter(Vec::from_iter(started).into_iter().rev().map(Process::wait));
        let report = ended.iter().map(Finished::to_string).collect::<String>();
        assert!(ended.iter().all(|rank| rank.status.success()), "{report}");
        ended
    }
}

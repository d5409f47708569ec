//! Faults that take namespaces, nftables, seccomp, a second user or the C ABI. Needs root.

#[allow(dead_code, reason = "the tests that need only Rust use the rest")]
#[path = "../../../ucp/tests/faults/cast.rs"]
mod cast;
mod containers;
mod networks;
mod saboteur;
mod scale;
mod shortages;

use ferrule_test::{Host, Process, example, run};
use std::process::Command;

/// A command that runs this executable on `host`, through the words of `wrapper`.
fn this_test(host: &Host, wrapper: &[&str]) -> Command {
    let mut command = host.command("env");
    command.args(wrapper).arg(std::env::current_exe().unwrap());
    command
}

fn play(host: &Host, settings: &[&str], role: fn()) -> Process {
    Process::play(&mut this_test(host, settings), role)
}

fn shell(host: &Host, script: &str) -> String {
    run(host.command("sh").args(["-ec", script])).stdout
}

fn c_programs_survive_their_peers(transport: &str) {
    print!("{}", run(Host::boot().command(example("peers")).env("UCX_TLS", transport)).stdout);
}

#[test]
fn c_programs_survive_their_peers_over_shm() {
    c_programs_survive_their_peers("shm");
}

#[test]
fn c_programs_survive_their_peers_over_tcp() {
    c_programs_survive_their_peers("tcp");
}

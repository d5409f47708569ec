//! Faults that take namespaces, nftables, seccomp, a second user or a C compiler. Needs root.

#[allow(dead_code, reason = "the tests that need only Rust use the rest")]
#[path = "../../../ucp/tests/faults/cast.rs"]
mod cast;
mod containers;
mod networks;
mod scale;

use ferrule_test::{Host, Process, Program, in_dist, in_workspace, run};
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

#[test]
fn c_programs_survive_their_peers() {
    let mut package = Command::new("pkg-config");
    let flags = run(package.args(["--cflags", "--libs"]).arg(in_dist("lib/pkgconfig/ferrule.pc")));
    let source = in_workspace("test/tests/places/peers.c");
    let program =
        Program::compile(Command::new("cc").arg(source).args(flags.stdout.split_whitespace()));
    let host = Host::boot();
    for transport in ["shm", "tcp"] {
        print!("{}", run(host.command(&program).env("UCX_TLS", transport)).stdout);
    }
}

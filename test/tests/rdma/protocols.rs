//! The protocols over each transport.

use crate::DEVICE;
use ferrule_test::{Process, example};
use std::{process::Command, time::Duration};

/// Emulation is slow.
pub const PATIENCE: Duration = Duration::from_secs(400);

/// Those of ucp's tests that depend most on the transport.
const CHOSEN: &str = "rma:: deaths:: remapping:: tags::every_size tags::a_message_of_20_mib";

/// What the fault tests divide their counts by, as an unoptimised build is emulated.
const SLOWNESS: (&str, &str) = ("SLOWNESS", "256");

pub fn over<'a>(transport: &str, command: &'a mut Command) -> &'a mut Command {
    command.env("UCX_TLS", format!("{transport},self")).env("UCX_NET_DEVICES", DEVICE);
    if transport == "efa" {
        command.env("FERRULE_EFA_PROVIDER", "verbs").envs(crate::libfabric::VARIABLES);
    }
    command
}

fn api_tests_pass(transport: &str, setting: Option<(&str, &str)>, filters: &str) {
    let mut tests = Command::new(example("api"));
    over(transport, &mut tests).envs(setting).args(filters.split(' '));
    let finished = Process::spawn(&mut tests).within(PATIENCE).wait().succeeded();
    let passed =
        |filter| finished.stdout.lines().any(|line| line.contains(filter) && line.ends_with(" ok"));
    assert!(filters.split(' ').all(passed), "{finished}");
}

#[test]
fn rc() {
    api_tests_pass("rc", None, CHOSEN);
}

#[test]
fn rc_with_paths() {
    let filters = "deaths:: remapping:: tags::every_size tags::a_message_of_20_mib";
    api_tests_pass("rc", Some(("UCX_IB_NUM_PATHS", "3")), filters);
}

#[test]
fn ud() {
    api_tests_pass("ud", None, CHOSEN);
}

#[test]
fn efa() {
    api_tests_pass("efa", None, CHOSEN);
}

#[test]
fn sleepers_are_woken() {
    for transport in ["rc", "ud"] {
        api_tests_pass(transport, Some(SLOWNESS), "sleeping::");
    }
}

/// Runs the fault tests but for the modules in `others`.
fn fault_tests_pass(others: &[&str]) {
    let mut tests = Command::new(example("faults"));
    tests.args(["--ignored", "--test-threads", "3", "::rc", "::ud"]).envs([SLOWNESS]);
    tests.args(others.iter().flat_map(|module| ["--skip", module]));
    let finished = Process::spawn(&mut tests).within(PATIENCE).wait().succeeded();
    assert!(["::rc ... ok", "::ud ... ok"].iter().all(|it| finished.stdout.contains(it)));
}

#[test]
fn deaths() {
    let others = ["closing::", "dump::", "floods::", "footprint::", "host_process::", "timeouts::"];
    fault_tests_pass(&others);
}

#[test]
#[ignore = "`make check-long` runs it"]
fn the_other_faults() {
    fault_tests_pass(&["deaths::"]);
}

fn c_program_passes(name: &str) {
    for transport in ["rc", "ud"] {
        let mut program = Command::new(example(name));
        over(transport, &mut program).envs([SLOWNESS]);
        Process::spawn(&mut program).within(PATIENCE).wait().succeeded();
    }
}

#[test]
fn c_programs_survive_their_peers() {
    c_program_passes("peers");
}

#[test]
fn c_programs_access_memory() {
    c_program_passes("memory");
}

#[test]
fn ud_with_drops() {
    api_tests_pass("ud", Some(("FERRULE_UD_LOSS_PERCENT", "10")), "tags::a_truncated rma::atomics");
}

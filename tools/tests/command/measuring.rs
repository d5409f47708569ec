//! Every test, in every mode, moves the right bytes.

use crate::{assert_fails, ferrule, measure, rows};
use ferrule_test::Process;
use std::io::Write;
use tempfile::NamedTempFile;

const MESSAGES: &str =
    "tag_lat tag_bw tag_sync_lat tag_sync_bw ucp_am_lat ucp_am_bw stream_lat stream_bw";
const TRANSFERS: &str = "ucp_put_lat ucp_put_bw ucp_get batch_put batch_get";
const ATOMICS: &str = "ucp_add ucp_fadd ucp_swap ucp_cswap";

fn batch_file(lines: impl Iterator<Item = String>) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    lines.for_each(|line| writeln!(file, "{line}").unwrap());
    file
}

/// Verifies each of `tests` with each of `variants`.
#[track_caller]
fn verify(options: &str, transport: &str, tests: &str, variants: &[&str]) {
    let kinds = batch_file(tests.split(' ').map(|test| format!("{test} -t {test}")));
    let modes = batch_file(variants.iter().enumerate().map(|(n, flags)| format!("{n} {flags}")));
    let mut command = ferrule(&format!("perftest --json --verify -n 20 -w 3 {options}"));
    command.args(["--batch-size", "5", "-b"]).arg(kinds.path()).arg("-b").arg(modes.path());
    let rows = rows(Process::spawn(&mut command).wait());

    let expected = tests.split(' ').flat_map(|test| std::iter::repeat_n(test, variants.len()));
    assert!(rows.iter().map(|row| &row["test"]).eq(expected), "{rows:?}");
    for row in rows {
        assert_eq!(row["transport"], transport, "{row}");
        assert_eq!(row["iterations"], 20 * row["threads"].as_u64().unwrap(), "{row}");
        assert!(row["messages_per_second"].as_f64() > Some(0.0), "{row}");
    }
}

fn verify_every_test(options: &str, transport: &str) {
    let sizes = ["-s 1", "-s 300001 -O 3", "-s 16,0,48,20k -D iov,iov"];
    verify(options, transport, &format!("{MESSAGES} {TRANSFERS}"), &sizes);
    verify(options, transport, ATOMICS, &["-s 4", "-s 8 -O 7"]);
}

#[test]
fn every_test_runs_over_shared_memory() {
    verify_every_test("--local", "shm");
}

#[test]
fn every_test_runs_over_tcp() {
    verify_every_test("--local -x tcp", "tcp");
}

#[test]
fn every_test_runs_on_one_worker() {
    verify_every_test("-l", "self");
}

#[test]
fn threads_keep_their_messages_apart_in_every_mode() {
    let tests = "tag_lat tag_bw ucp_am_bw stream_bw ucp_put_bw ucp_cswap";
    verify("--local -T 3 -C", "shm", tests, &["-M single", "-M serialized", "-M multi"]);
}

#[test]
fn every_way_to_receive_and_to_wait_works() {
    let modes =
        ["-U -C -H 100 -r recv_data -s 70k", "-E sleep", "-E sleep -U -s 70k -T 2 -M multi"];
    verify("--local", "shm", MESSAGES, &modes);
    verify("--local -x tcp", "tcp", "tag_lat ucp_put_bw ucp_get ucp_fadd", &["-o", "-E sleep"]);
    verify("--local", "shm", "tag_bw ucp_am_lat ucp_put_bw ucp_get", &["-s 0"]);
}

#[test]
fn with_no_arguments_it_sweeps_the_sizes_and_names_the_transport() {
    let finished = ferrule_test::run(&mut ferrule("perftest"));
    let lines = Vec::from_iter(finished.stdout.lines());
    for heading in ["transport", "median µs", "p99 µs", "MiB/s", "messages/s"] {
        assert!(lines[0].contains(heading), "{finished}");
    }
    assert!(lines[1].contains(" 8 B ") && lines[10].contains(" 4 MiB "), "{finished}");
    assert!(lines[1..].iter().all(|line| line.contains(" shm ")), "{finished}");
    assert!(finished.stderr.is_empty() && !finished.stdout.contains('\x1b'), "{finished}");
}

#[test]
fn the_figures_agree_with_each_other_and_with_the_traffic() {
    let mut command = ferrule("perftest --json --local -t tag_lat -s 100 -n 1000 -w 500");
    let finished = ferrule_test::run(command.env("FERRULE_STATS", "y"));
    let counts = finished.stderr.lines().filter_map(|line| line.split_once("shm sent="));
    let sent = counts.map(|(_, rest)| rest.split(' ').next().unwrap().parse::<u32>().unwrap());
    assert_eq!(sent.filter(|sent| (1500..1600).contains(sent)).count(), 2, "{finished}");

    let row = &rows(finished)[0];
    let figure = |path| row.pointer(path).unwrap().as_f64().unwrap();
    let rate = figure("/messages_per_second");
    assert!((figure("/bytes_per_second") - 100.0 * rate).abs() <= 1.0, "{row}");
    assert!((figure("/latency_ns/mean") * rate / 1e9 - 1.0).abs() < 0.01, "{row}");
    assert!(figure("/latency_ns/median") <= figure("/latency_ns/p99"), "{row}");
}

/// Only starting these sends would make terabytes a second. A slow machine cannot fail it.
#[test]
fn the_clock_runs_until_the_last_window_has_arrived() {
    for place in ["-l", "--local"] {
        let row = &measure(&format!("{place} -x tcp -t tag_bw -s 16m -O 8 -n 8 -w 8"))[0];
        assert!(row["bytes_per_second"].as_f64().unwrap() < 2e11, "{row}");
    }
}

#[test]
fn the_samples_of_latency_add_up_to_the_time_of_the_rate() {
    let tests = ["tag_bw -s 1m", "tag_bw", "ucp_put_bw -s 1m", "ucp_get -s 1m", "ucp_add"];
    let file = batch_file(tests.iter().map(|test| format!("test -t {test}")));
    for options in ["--local -n 8", "--local -x tcp -n 21", "-l -x tcp -n 1"] {
        for row in measure(&format!("{options} -O 8 -R 100 -b {}", file.path().display())) {
            let figure = |path| row.pointer(path).unwrap().as_f64().unwrap();
            let mean = figure("/latency_ns/mean");
            assert!((mean * figure("/messages_per_second") / 1e9 - 1.0).abs() < 1e-3, "{row}");
            assert!(figure("/latency_ns/at_rank") >= 0.999 * mean, "{row}");
        }
    }
}

#[test]
fn buffers_fit_blocks_of_65536_and_of_65537_bytes() {
    for (test, transport) in [("batch_get", "shm"), ("batch_put", "tcp")] {
        let options = format!("--local -t {test} -x {transport} -T 16 --batch-size 16 -n 1 -w 0");
        let rows = measure(&format!("{options} --verify --sweep=65536,65537"));
        assert!(rows.iter().map(|row| &row["size"]).eq(&[65_536, 65_537]));
    }
}

#[test]
fn a_gibibyte_takes_blocks_of_65536_bytes_and_refuses_those_of_65537() {
    let options = "perftest --local -t batch_get -T 16 --batch-size 1024 --buffer-size 1g";
    // The whole plan is checked first, so the first size has passed when the second is refused.
    let process = Process::spawn(&mut ferrule(&format!("{options} --sweep=65536,65537")));
    let sum = "16 threads x 1,024 blocks x 65,537 bytes = 1,073,758,208 bytes, \
               which is 16,384 more than --buffer-size of 1,073,741,824";
    assert_fails(process, 2, &[sum]);
}

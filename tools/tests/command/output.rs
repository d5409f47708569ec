//! The forms of the results, on a terminal and off it.

use crate::ferrule;
use ferrule_test::run;
use rustix::pty::{self, OpenptFlags};
use std::fs::{self, File};
use std::io::Read;
use std::process::Stdio;

#[test]
fn csv_starts_with_the_batch_files_and_the_columns_of_ucx_perftest() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("sizes"), "\u{feff}a,b\t-s 8\r\n\r\nbig -s 1k\r\n").unwrap();
    let finished = run(ferrule("perftest -l -t tag_bw -n 9 -v -b sizes").current_dir(&folder));
    let lines = Vec::from_iter(finished.stdout.lines());
    assert_eq!(
        lines[0],
        "sizes,iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,\
         overall_mr,p99_lat,test,size,transport"
    );
    assert!(lines[1].starts_with("\"a,b\",9,") && lines[1].ends_with(",tag_bw,8,self"));
    assert!(lines[2].starts_with("big,9,") && lines[2].ends_with(",tag_bw,1024,self"));
}

#[test]
fn a_percentile_is_named_exactly_and_shown_once() {
    let printed = |options| run(&mut ferrule(&format!("perftest -l -s 8 -n 1 {options}"))).stdout;
    let csv = printed("-R 99.99 -v");
    assert!(csv.starts_with("iterations,99.99_percentile_lat,"), "{csv}");
    let table = printed("-R 99");
    assert!(table.contains("median") && table.matches("p99").count() == 1, "{table}");
}

#[test]
fn the_plot_has_both_figures_and_names_its_curve() {
    let folder = tempfile::tempdir().unwrap();
    run(ferrule("perftest -l --sweep=0,8,1k,64k -n 9 --plot out.svg").current_dir(&folder));
    let svg = fs::read_to_string(folder.path().join("out.svg")).unwrap();
    for text in ["<svg", "Median latency", "Bandwidth", "tag over self", "1 KiB"] {
        assert!(svg.contains(text), "{text}");
    }
    assert_eq!(svg.matches("<circle").count(), 2 * 3);
}

#[test]
fn no_curve_has_two_points_of_one_size() {
    let folder = tempfile::tempdir().unwrap();
    let plot = |lines: &str| {
        fs::write(folder.path().join("tests"), lines).unwrap();
        run(ferrule("perftest -l -t tag_bw -n 9 -b tests --plot out.svg").current_dir(&folder));
        fs::read_to_string(folder.path().join("out.svg")).unwrap()
    };
    assert!(plot("a -s 8\nc -s 4k\n").contains("tag_bw over self"));
    let svg = plot("a -s 8\nb -s 8 -U\nc -s 4k\nd -s 4k -U\n");
    for name in ["a", "b", "c", "d"] {
        assert!(svg.contains(&format!("{name} over self")), "{name}");
    }
}

/// All that the command writes to a terminal.
fn on_a_terminal(words: &str) -> String {
    let master =
        pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    pty::unlockpt(&master).unwrap();
    let name = pty::ptsname(&master, Vec::new()).unwrap().into_string().unwrap();
    let open = || File::options().write(true).open(&name).unwrap();
    let mut child =
        ferrule(words).env("TERM", "xterm").stdout(open()).stderr(open()).spawn().unwrap();
    let mut shown = Vec::new();
    // A terminal that has been closed reads as an error.
    File::from(master).read_to_end(&mut shown).unwrap_err();
    assert!(child.wait().unwrap().success());
    String::from_utf8(shown).unwrap()
}

#[test]
fn a_terminal_shows_progress_unless_told_not_to() {
    let words = "perftest -l -t tag_lat --duration 500ms";
    assert!(on_a_terminal(words).contains("tag_lat at 8 B ["));
    assert!(!on_a_terminal(&format!("{words} -f")).contains('\x1b'));
}

#[test]
fn a_closed_pipe_is_no_error() {
    for words in ["perftest -n 1", "info", "completions bash"] {
        let (_, closed) = std::io::pipe().unwrap();
        let output = ferrule(words).stdout(closed).stderr(Stdio::piped()).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{words}: {output:?}");
    }
}

#[test]
fn any_other_closed_pipe_is_an_error() {
    let (_, closed) = std::io::pipe().unwrap();
    let mut command = ferrule("perftest -l -s 8 -n 1 --plot /dev/stdin");
    let output = command.stdin(closed).output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains("Broken pipe"), "{output:?}");
}

#[test]
fn help_has_examples_and_completions_know_the_tests() {
    for command in ["perftest", "info", "run"] {
        assert!(run(ferrule(command).arg("--help")).stdout.contains("Examples:"));
    }
    for shell in ["bash", "zsh", "fish"] {
        assert!(run(ferrule("completions").arg(shell)).stdout.contains("ucp_put_lat"));
    }
}

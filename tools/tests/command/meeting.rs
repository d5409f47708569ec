//! Servers, clients and ranks, and what each says when the other is absent.

use crate::{assert_fails, ferrule, rows};
use ferrule_test::{Process, Ranks};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

const PATIENCE: Duration = Duration::from_secs(100);

/// A loopback address and a port that no other test has.
struct Place(String, String);

impl Place {
    fn new() -> Self {
        let master = Ranks::new(2).master();
        let (host, port) = master.split_once(':').unwrap();
        Self(host.into(), port.into())
    }

    fn server(&self, options: &str) -> Process {
        Process::spawn(&mut ferrule(&format!("perftest --bind {} -p {} {options}", self.0, self.1)))
    }

    fn client(&self, options: &str) -> Command {
        ferrule(&format!("perftest {} -p {} --connect-timeout 100s {options}", self.0, self.1))
    }

    fn socket_address(&self) -> String {
        format!("{}:{}", self.0, self.1)
    }
}

#[track_caller]
fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Some(value) => return value,
            None => assert!(Instant::now() < deadline, "it never happened"),
        }
        thread::sleep(Duration::from_millis(5));
    }
}

/// A quick test and then an endless one, so that the first row shows that both sides are busy.
fn start_endless(mut command: Command) -> Process {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "quick -n 1\nendless --duration 5m\n").unwrap();
    let process = Process::spawn(command.args(["-t", "tag_lat", "-b"]).arg(file.path()));
    process.wait_for_line("quick");
    process
}

#[test]
fn a_client_that_starts_first_chooses_the_test() {
    let place = Place::new();
    let client = Process::spawn(&mut place.client("--json -t tag_bw -s 1k -n 50 -w 0 -O 8 -f"));
    let server = place.server("-t tag_lat -x tcp");
    let row = &rows(client.wait())[0];
    assert_eq!([&row["test"], &row["transport"]], ["tag_bw", "tcp"]);
    assert_eq!([&row["size"], &row["iterations"]], [1024, 50]);
    server.wait().succeeded();
}

#[test]
fn a_server_outlasts_a_health_check() {
    let place = Place::new();
    let server = place.server("");
    let mut check = eventually(|| TcpStream::connect(place.socket_address()).ok());
    check.write_all(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    check.set_read_timeout(Some(PATIENCE)).unwrap();
    let _ = check.read_to_end(&mut Vec::new());
    ferrule_test::run(&mut place.client("-t tag_lat -n 5"));
    assert!(server.wait().succeeded().stderr.contains("Turned"));
}

#[test]
fn callers_that_stay_silent_keep_no_client_waiting() {
    let place = Place::new();
    let server = place.server("");
    let _idle = [(); 3].map(|()| eventually(|| TcpStream::connect(place.socket_address()).ok()));
    ferrule_test::run(&mut place.client("-t tag_lat -n 5 --connect-timeout 0"));
    server.wait().succeeded();
}

#[test]
fn a_server_outlasts_a_client_that_gave_up() {
    let place = Place::new();
    let server = place.server("");
    let mut gone = eventually(|| TcpStream::connect(place.socket_address()).ok());
    writeln!(gone, "ferrule perftest {}", env!("CARGO_PKG_VERSION")).unwrap();
    gone.shutdown(Shutdown::Write).unwrap();
    gone.set_read_timeout(Some(PATIENCE)).unwrap();
    gone.read_to_end(&mut Vec::new()).unwrap();
    ferrule_test::run(&mut place.client("-t tag_lat -n 5 --connect-timeout 0"));
    server.wait().succeeded();
}

#[test]
fn a_client_outlasts_a_forwarder_that_has_no_server_yet() {
    let place = Place::new();
    let forwarder = TcpListener::bind(place.socket_address()).unwrap();
    forwarder.set_nonblocking(true).unwrap();
    let client = Process::spawn(&mut place.client("-t tag_lat -n 5"));
    drop(eventually(|| forwarder.accept().ok()));
    // A child that another test is starting may hold the socket for a moment.
    rustix::net::shutdown(&forwarder, rustix::net::Shutdown::Read).unwrap();
    let server = place.server("");
    client.wait().succeeded();
    server.wait().succeeded();
}

#[test]
fn a_port_that_is_closed_taken_or_another_programs_is_named() {
    let place = Place::new();
    let client = || Process::spawn(&mut place.client("--connect-timeout 0"));
    assert_fails(client(), 1, &["cannot reach", &format!("perftest --server -p {}", place.1)]);

    let other = TcpListener::bind(place.socket_address()).unwrap();
    assert_fails(place.server(""), 1, &[&format!("cannot listen on port {}", place.1)]);
    let client = client();
    other.accept().unwrap().0.write_all(b"SSH-2.0\r\n").unwrap();
    assert_fails(client, 1, &["it is not ferrule perftest"]);
}

#[test]
fn a_client_that_measures_nothing_leaves_the_plot_as_it_was() {
    let (place, folder) = (Place::new(), tempfile::tempdir().unwrap());
    fs::write(folder.path().join("old.svg"), "old").unwrap();
    for name in ["old.svg", "new.svg"] {
        let mut client = place.client(&format!("--connect-timeout 0 --plot {name}"));
        assert_fails(Process::spawn(client.current_dir(&folder)), 1, &["cannot reach"]);
    }
    assert_eq!(fs::read_to_string(folder.path().join("old.svg")).unwrap(), "old");
    assert!(!folder.path().join("new.svg").exists());
}

#[test]
fn sides_that_share_no_transport_both_say_so() {
    let place = Place::new();
    let server = place.server("-x shm");
    let client = Process::spawn(&mut place.client("-x tcp -t tag_lat"));
    assert_fails(client, 1, &["tag_lat at 8 B", "UCX_TLS"]);
    assert_fails(server, 1, &["UCX_TLS"]);
}

#[test]
fn a_server_with_no_async_progress_refuses_to_be_passive() {
    let place = Place::new();
    let mut server = ferrule(&format!("perftest --bind {} -p {}", place.0, place.1));
    let server = Process::spawn(server.env("FERRULE_ASYNC_PROGRESS", "n"));
    let client = Process::spawn(&mut place.client("-t ucp_get -x tcp -n 1 -o"));
    assert_fails(client, 1, &["FERRULE_ASYNC_PROGRESS=n"]);
    assert_fails(server, 1, &["FERRULE_ASYNC_PROGRESS=n"]);
}

#[test]
fn either_side_ends_when_the_other_is_killed() {
    for kills_server in [true, false] {
        let place = Place::new();
        let (server, client) = (place.server(""), start_endless(place.client("")));
        let (victim, survivor) = if kills_server { (server, client) } else { (client, server) };
        victim.kill();
        assert_fails(survivor, 1, &["ferrule: "]);
    }
}

#[test]
fn both_sides_probe_their_link_within_the_keepalive_timeout() {
    let place = Place::new();
    let mut client = place.client("");
    client.env("FERRULE_KEEPALIVE_TIMEOUT", "8s");
    let _sides = (place.server(""), start_endless(client));
    let host = u32::from_ne_bytes(place.0.parse::<Ipv4Addr>().unwrap().octets());
    let server = format!("{host:08X}:{:04X}", place.1.parse::<u16>().unwrap());
    // The server's address is in column 1 of its own socket, and in column 2 of the client's.
    for (column, seconds) in [(1, 15), (2, 2)] {
        let hundredths = eventually(|| {
            fs::read_to_string("/proc/net/tcp").unwrap().lines().find_map(|line| {
                let fields = Vec::from_iter(line.split_whitespace());
                let keepalive = fields[5].strip_prefix("02:").filter(|_| fields[column] == server);
                u64::from_str_radix(keepalive?, 16).ok()
            })
        });
        assert!(hundredths <= 100 * seconds, "the next probe is in {hundredths}0 ms");
    }
}

#[test]
fn the_two_local_processes_are_pinned_apart() {
    let first = start_endless(ferrule("perftest --local"));
    let field = |pid: &str, name: &str| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        Some(status.lines().find_map(|line| line.strip_prefix(name))?.trim().to_owned())
    };
    let parent = first.id().to_string();
    let mut all =
        fs::read_dir("/proc").unwrap().flat_map(|entry| entry.unwrap().file_name().into_string());
    let second = all.find(|pid| field(pid, "PPid:").as_ref() == Some(&parent)).unwrap();
    let [ours, first, second] =
        ["self", &parent, &second].map(|pid| field(pid, "Cpus_allowed_list:").unwrap());
    assert_eq!(first != second, ours.contains([',', '-']), "{first} and {second} of {ours}");
}

#[test]
fn a_second_process_that_ends_badly_fails_the_run() {
    let folder = tempfile::tempdir().unwrap();
    // As a leak checker would, it changes the status at exit.
    let source = r#"
        #include <string.h>
        #include <unistd.h>
        static int is_partner;
        __attribute__((constructor)) static void start(int argc, char **argv) {
            is_partner = argc > 2 && !strcmp(argv[2], "--partner");
        }
        __attribute__((destructor)) static void end(void) { if (is_partner) _exit(7); }
    "#;
    fs::write(folder.path().join("spoil.c"), source).unwrap();
    let arguments = ["-shared", "-fPIC", "spoil.c", "-o", "spoil.so"];
    ferrule_test::run(Command::new("cc").args(arguments).current_dir(&folder));
    let mut command = ferrule("perftest --local -s 8 -n 1");
    command.env("LD_PRELOAD", folder.path().join("spoil.so"));
    assert_fails(Process::spawn(&mut command), 1, &["second process", "exit status: 7"]);
}

#[test]
fn two_ranks_need_no_host_and_the_first_prints() {
    let mut ranks = Ranks::new(2).run(|_| ferrule("perftest --json -t ucp_am_lat -n 30 --verify"));
    assert_eq!(ranks.pop().unwrap().stdout, "");
    assert_eq!(rows(ranks.pop().unwrap())[0]["iterations"], 30);
}

#[test]
fn every_rank_ends_when_the_job_or_the_test_is_wrong() {
    let start = |size, options| {
        let ranks = Ranks::new(size);
        Vec::from_iter((0..size).map(|rank| ranks.start(rank, &mut ferrule(options))))
    };
    for rank in start(3, "perftest -t tag_lat") {
        assert_fails(rank, 2, &["takes 2 ranks, and this job has 3"]);
    }
    let mut ranks = start(2, "perftest -t ucp_add -s 3");
    assert_eq!(ranks.pop().unwrap().wait().succeeded().stderr, "");
    assert_fails(ranks.pop().unwrap(), 2, &["takes 4 or 8 bytes"]);
    assert_fails(Ranks::new(2).start(2, &mut ferrule("perftest")), 2, &["RANK"]);
}

//! `ferrule info`.

use crate::{assert_fails, ferrule};
use ferrule_test::{Process, run};

/// The paragraph about one transport.
#[track_caller]
fn about<'a>(output: &'a str, transport: &str) -> &'a str {
    let heading = format!("  {transport}: ");
    output.split("\n\n").find(|paragraph| paragraph.starts_with(&heading)).expect(output)
}

#[test]
fn a_working_transport_shows_its_devices_limits_and_protocols() {
    let output = run(&mut ferrule("info")).stdout;
    for transport in ["self", "shm", "tcp"] {
        for text in [": available", "devices", "in one piece", "from 0 B: eager", ": rendezvous"] {
            assert!(about(&output, transport).contains(text), "no {text:?} in {output}");
        }
    }
    assert!(about(&output, "tcp").contains("lo has 127.0.0.1/8"), "{output}");
}

#[test]
fn a_missing_transport_says_why_and_dc_that_it_is_untried() {
    let output = run(&mut ferrule("info -d")).stdout;
    // No RDMA device is called `lo`, so none opens even where there are some.
    let reasons: &[&str] = match cfg!(feature = "verbs") {
        true => &["see `ibv_devinfo`", "UCX_NET_DEVICES"],
        false => &["install libibverbs-dev"],
    };
    for paragraph in ["rc", "ud"].map(|transport| about(&output, transport)) {
        assert!(paragraph.contains("not available"), "{output}");
        assert!(reasons.iter().any(|reason| paragraph.contains(reason)), "{output}");
    }
    for text in ["only when UCX_TLS names it", "DC has not run on hardware"] {
        assert!(about(&output, "dc").contains(text), "{output}");
    }
    assert!(!output.contains("Settings"));
}

#[test]
fn settings_take_effect_in_any_spelling_and_show_their_source() {
    let variables = [("UCX_TLS", " SM , Self "), ("FERRULE_RNDV_THRESH", "2KiB")];
    let output = run(ferrule("info").envs(variables)).stdout;
    assert!(about(&output, "shm").contains("from 2 KiB: rendezvous"), "{output}");
    assert!(about(&output, "tcp").contains("UCX_TLS leaves it out"), "{output}");
    let line = |start| output.lines().find(|line| line.contains(start)).expect(start);
    assert!(line("FERRULE_TLS=SM,Self").contains("from UCX_TLS"));
    assert!(line("FERRULE_RNDV_THRESH=2K ").contains("the default is 'auto'"));
    assert!(ucp::Settings::default().list().iter().all(|it| output.contains(it.meaning)));
}

#[test]
fn an_unknown_setting_gets_the_nearest_name_and_a_secret_stays_one() {
    let variables = [("FERRULE_RNDV_TRESH", "1"), ("FERRULE_LISTENER_SECRET", "hunter2")];
    let finished = run(ferrule("info -c").envs(variables));
    assert!(finished.stderr.contains("the nearest is FERRULE_RNDV_THRESH"), "{finished}");
    assert!(!finished.stdout.contains("hunter2") && !finished.stdout.contains("Transports"));
    assert_eq!(
        run(ferrule("info -c").envs(variables).env("FERRULE_LOG_LEVEL", "error")).stderr,
        ""
    );
    assert_fails(Process::spawn(ferrule("info -c").env("UCX_TLS", "bogus")), 2, &["bogus"]);
}

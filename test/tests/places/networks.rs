//! Hosts that are network namespaces, joined by a veth.

use crate::cast::*;
use crate::{play, shell};
use ferrule_test::{Host, listen, say};
use std::time::{Duration, Instant};
use ucp::ErrorKind;

/// Two hosts, with the first and the second address in each of `networks`.
fn joined(networks: &[&str]) -> [Host; 2] {
    let hosts = [Host::boot(), Host::boot()];
    let [one, other] = hosts.each_ref().map(|host| host.id().to_string());
    let link = ["link", "add", "name", "eth0", "netns", &one, "type", "veth"];
    ferrule_test::run(
        std::process::Command::new("ip").args(link).args(["peer", "name", "eth0", "netns", &other]),
    );
    for (host, number) in hosts.iter().zip(1..) {
        for network in networks {
            let suffix = if network.contains(':') { "64 nodad" } else { "24" };
            shell(host, &format!("ip address add {network}{number}/{suffix} dev eth0"));
        }
        shell(host, "ip link set eth0 up");
    }
    hosts.iter().for_each(|host| await_link(host, "eth0"));
    hosts
}

fn await_link(host: &Host, device: &str) {
    shell(host, &format!("until ip link show {device} | grep -q 'state UP'; do sleep 0.01; done"));
}

/// Makes a host look as if it had a kernel of its own.
fn set_apart(host: &Host) {
    shell(
        host,
        "cd /proc/sys/kernel/random; cat uuid >$TMPDIR/id; mount --bind $TMPDIR/id boot_id",
    );
}

fn filter(host: &Host, rule: &str) {
    let chain = "add table inet t; add chain inet t input { type filter hook input priority 0; }";
    shell(host, &format!("nft '{chain}; add rule inet t input {rule}'"));
}

#[test]
fn two_hosts_talk_over_tcp_with_no_settings() {
    for (network, is_apart) in [("192.0.2.", false), ("192.0.2.", true), ("2001:db8::", true)] {
        let [one, other] = joined(&[network]);
        if is_apart {
            set_apart(&other);
        }
        let server = play(&one, &[], || echo(&meet()));
        let client = play(&other, &[], || {
            let peer = meet();
            converse(&peer);
            assert_eq!(peer.transport(), Some("tcp"));
        });
        acquaint(&server, &client);
        client.wait().succeeded();
    }
}

#[test]
fn workers_keep_to_the_ports_that_a_firewall_leaves_open() {
    let [one, other] = joined(&["192.0.2."]);
    for host in [&one, &other] {
        filter(host, "tcp flags == syn tcp dport != 6300-6301 drop");
    }
    for devices in ["UCX_NET_DEVICES=all", "UCX_NET_DEVICES=eth0"] {
        let settings = ["UCX_TLS=tcp", "UCX_TCP_PORT_RANGE=6300-6301", devices];
        let server = play(&one, &settings, || {
            let (first, peer) = (ucp::Context::new().unwrap().worker().unwrap(), meet());
            let refusal = first.context().worker().unwrap_err().to_string();
            assert!(refusal.contains("UCX_TCP_PORT_RANGE=6300-6301"), "{refusal}");
            peer.send(1, &receive(peer.worker(), 1).1).unwrap();
        });
        let client = play(&other, &settings, || {
            let peer = meet();
            peer.send(1, b"through").unwrap();
            assert_eq!(receive(peer.worker(), 1).1, b"through");
        });
        acquaint(&server, &client);
        both_succeed([server, client]);
    }
}

#[test]
fn a_client_connects_where_it_called_though_the_server_does_not_know_that_address() {
    let [one, other] = joined(&[]);
    shell(&other, "ip address add 192.0.2.2/24 dev eth0");
    let server = play(&one, &[], || {
        let listener = introduce().listen("0.0.0.0:6300".parse().unwrap()).unwrap();
        say("port", listener.local_address().port());
        echo(&listener.next_caller().wait().unwrap().accept().unwrap());
    });
    server.hear("port");
    shell(&one, "ip address add 192.0.2.1/24 dev eth0");
    let client = play(&other, &[], || {
        converse(&introduce().call("192.0.2.1:6300".parse().unwrap()).unwrap())
    });
    client.wait().succeeded();
}

#[test]
fn a_time_out_names_the_port_that_a_firewall_has_closed() {
    let [one, other] = joined(&["192.0.2."]);
    filter(&one, "tcp dport 6300 drop");
    let server = play(&one, &["UCX_TCP_PORT_RANGE=6300"], || echo(&meet()));
    let client = play(&other, &["FERRULE_CONNECT_TIMEOUT=500ms"], || {
        let peer = meet();
        let caller = peer.worker().call("192.0.2.1:6300".parse().unwrap()).unwrap();
        for error in [peer, caller].map(|it| it.establish().unwrap_err()) {
            assert!(error.to_string().contains("192.0.2.1:6300 is silent"), "{error}");
        }
    });
    client.tell(address_of(&server));
    client.wait().succeeded();
}

#[test]
fn a_connection_that_only_a_syn_cookie_knew_of_is_not_lost() {
    let [one, other] = joined(&["192.0.2."]);
    shell(&one, "echo 2 >/proc/sys/net/ipv4/tcp_syncookies");
    filter(&one, "tcp flags == ack limit rate 1/hour burst 1 packets drop");
    let server = play(&one, &[], || echo(&meet()));
    let client = play(&other, &[], || converse(&meet()));
    acquaint(&server, &client);
    client.wait().succeeded();
}

#[test]
fn perftest_runs_from_a_client_that_cannot_be_called() {
    let [server, client] = joined(&["192.0.2."]);
    filter(&client, "tcp flags == syn reject with tcp reset");
    let perftest = |host: &Host, words: &str| {
        let mut command = host.command(ferrule_test::in_dist("bin/ferrule"));
        ferrule_test::Process::spawn(command.arg("perftest").args(words.split(' ')))
    };
    for _ in 0..5 {
        let serving = perftest(&server, "-p 6300");
        shell(&server, "until ss -Hltn sport 6300 | grep -q .; do sleep 0.01; done");
        both_succeed([perftest(&client, "192.0.2.1 -p 6300 -t tag_lat -n 10"), serving]);
    }
}

#[test]
fn a_named_interface_is_called_from_and_may_have_a_link_local_address() {
    let [one, other] = joined(&["169.254.7."]);
    shell(&other, "ip address add 169.254.7.3/24 dev eth0 label eth0:named");
    filter(&one, "ip saddr 169.254.7.2 drop");
    let server = play(&one, &["UCX_NET_DEVICES=eth0"], || {
        assert_eq!(receive(&introduce(), 1).1, b"from the second address");
    });
    let client = play(&other, &["UCX_NET_DEVICES=eth0:named"], || {
        meet().send_sync(1, b"from the second address").unwrap();
    });
    client.tell(address_of(&server));
    both_succeed([server, client]);
}

#[test]
fn a_worker_has_the_addresses_of_its_own_time_even_if_they_are_tentative() {
    let [one, other] = joined(&["192.0.2."]);
    shell(&other, "ip address add 2001:db8::2/64 dev eth0 nodad");
    let server = play(&one, &["UCX_NET_DEVICES=eth0"], || {
        let context = ucp::Context::new().unwrap();
        say("opened", true);
        listen();
        let worker = context.worker().unwrap();
        say("address", worker.address());
        assert_eq!(receive(&worker, 1).1, b"found");
    });
    server.hear("opened");
    shell(&one, "ip -4 address flush dev eth0; ip address add 2001:db8::1/64 dev eth0");
    server.tell("");
    let address = address_of(&server);
    shell(&one, "while ip address show dev eth0 tentative | grep -q .; do sleep 0.05; done");
    let client = play(&other, &[], || meet().send_sync(1, b"found").map(drop).unwrap());
    client.tell(address);
    both_succeed([server, client]);
}

#[test]
fn keepalive_finds_that_a_connection_within_the_host_has_lost_its_address() {
    let [host, _other] = joined(&["192.0.2."]);
    let settings = ["UCX_TLS=tcp", "UCX_NET_DEVICES=eth0", "FERRULE_KEEPALIVE_TIMEOUT=1s"];
    let server = play(&host, &settings, || echo(&meet()));
    let client = play(&host, &settings, || {
        let peer = meet();
        peer.establish().unwrap();
        say("connected", true);
        assert_eq!(peer.failure().wait().unwrap().kind(), ErrorKind::Disconnected);
    });
    acquaint(&server, &client);
    client.hear("connected");
    shell(&host, "ip address flush dev eth0");
    server.kill();
    client.wait().succeeded();
}

#[test]
fn rank_zero_is_found_over_either_family_though_its_own_name_leads_to_loopback() {
    let hosts = joined(&["192.0.2.", "2001:db8::"]);
    shell(&hosts[0], "echo 1 >/proc/sys/net/ipv6/bindv6only");
    for address in ["192.0.2.1", "2001:db8::1"] {
        let ranks = [(0, "127.0.1.1"), (1, address)].map(|(rank, master)| {
            let name = format!("echo {master} master >hosts; mount --bind hosts /etc/hosts");
            shell(&hosts[rank], &name);
            let rank_variable = format!("RANK={rank}");
            let seat = [&rank_variable, "WORLD_SIZE=2", "MASTER_ADDR=master", "MASTER_PORT=6300"];
            play(&hosts[rank], &seat, || ucp::Job::join().unwrap().barrier().unwrap())
        });
        both_succeed(ranks);
    }
}

#[test]
fn a_host_that_has_only_ipv6_loopback() {
    let host = Host::boot();
    shell(&host, "ip address delete 127.0.0.1/8 dev lo");
    let server = play(&host, &["UCX_TLS=tcp"], || {
        let listener = introduce().listen("[::1]:0".parse().unwrap()).unwrap();
        say("listener", listener.local_address());
        echo(&listener.next_caller().wait().unwrap().accept().unwrap());
    });
    let client = play(&host, &["UCX_TLS=tcp"], || {
        let peer = meet();
        peer.establish().unwrap();
        converse(&peer.worker().call(listen().parse().unwrap()).unwrap());
    });
    client.tell(address_of(&server));
    client.tell(server.hear("listener"));
    client.wait().succeeded();
}

#[test]
fn a_shared_bridge_address_a_refusal_and_a_black_hole_are_passed_over() {
    let hosts = joined(&["192.0.2.", "198.51.100.", "203.0.113."]);
    let ports = |range| format!("echo {range} >/proc/sys/net/ipv4/ip_local_port_range");
    for host in &hosts {
        set_apart(host);
        shell(
            host,
            "ip link add name docker0 type bridge; ip link add name guest type veth peer name port
            ip link set port master docker0; ip address add 172.17.0.1/16 dev docker0
            for device in guest port docker0; do ip link set $device up; done",
        );
        await_link(host, "docker0");
        // Both workers get one port, so the wrong worker answers on the caller's own bridge.
        shell(host, &ports("40000 40000"));
    }
    let [near, far] = &hosts;
    filter(far, "ip daddr 192.0.2.2 meta l4proto tcp reject with tcp reset");
    filter(far, "ip daddr 198.51.100.2 drop");
    let server = play(far, &[], || echo(&meet()));
    let client = play(near, &[], || {
        let (worker, address) = (introduce(), listen().parse().unwrap());
        let connect = |_| {
            let (start, peer) = (Instant::now(), worker.connect(&address).unwrap());
            peer.establish().unwrap();
            (start.elapsed(), peer)
        };
        let calls = [(); 3].map(connect);
        converse(&calls[0].1);
        say("milliseconds", calls.iter().map(|call| call.0.as_millis()).min().unwrap());
        listen();
        say("error", worker.connect(&address).unwrap().establish().unwrap_err());
    });
    let addresses = [&server, &client].map(address_of);
    hosts.iter().for_each(|host| drop(shell(host, &ports("40001 50000"))));
    server.tell(&addresses[1]);
    client.tell(&addresses[0]);
    let milliseconds: u32 = client.hear("milliseconds").parse().unwrap();
    println!("connected in {milliseconds} ms");
    assert!(milliseconds < 1000);

    shell(far, "nft flush ruleset");
    filter(far, "meta l4proto tcp reject with tcp reset");
    client.tell("");
    let error = client.hear("error");
    assert!(error.contains("172.17.0.1:40000: another worker listens there"), "{error}");
}

#[test]
fn keepalive_finds_a_cut_link_over_tcp() {
    a_cut_link_is_found_whether_idle_or_sending(&[]);
}

#[test]
fn keepalive_finds_a_cut_link_over_efa() {
    let efa = ["UCX_TLS=efa", "FERRULE_EFA_PROVIDER=tcp", "UCX_NET_DEVICES=eth0"];
    a_cut_link_is_found_whether_idle_or_sending(&efa);
}

fn a_cut_link_is_found_whether_idle_or_sending(settings: &[&str]) {
    let [near, far] = joined(&["192.0.2."]);
    // A link-local address may not be ready yet, and libfabric would take it.
    for host in [&near, &far] {
        shell(host, "echo 1 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6");
    }
    let server = play(&far, settings, || echo(&meet()));
    let client = play(&near, &[settings, &["FERRULE_KEEPALIVE_TIMEOUT=2s"]].concat(), || {
        let (worker, address) = (introduce(), listen().parse().unwrap());
        let [idle, sending] = [(); 2].map(|()| worker.connect(&address).unwrap());
        idle.establish().and(sending.establish()).unwrap();
        let silence = idle.failure().wait_timeout(Duration::from_secs(3));
        assert_eq!(silence.unwrap_err().kind(), ErrorKind::TimedOut, "silence is not a cut");
        say("connected", true);
        listen();
        let start = Instant::now();
        assert_eq!(sending.send_sync(1, b"anyone?").unwrap_err().kind(), ErrorKind::Disconnected);
        assert_eq!(idle.failure().wait().unwrap().kind(), ErrorKind::Disconnected);
        say("found after", format_args!("{:?}", start.elapsed()));
        assert!(start.elapsed() < Duration::from_secs(20), "the setting has no effect");
    });
    acquaint(&server, &client);
    client.hear("connected");
    filter(&far, "drop");
    client.tell("");
    print!("{}", client.wait().succeeded().stdout);
}

#[test]
fn a_stopped_peer_with_a_full_socket_is_not_taken_for_a_cut_link() {
    let [near, far] = joined(&["192.0.2."]);
    shell(&far, "echo 4096 65536 65536 >/proc/sys/net/ipv4/tcp_rmem");
    let server = play(&far, &[], || echo(&meet()));
    let client = play(&near, &["FERRULE_KEEPALIVE_TIMEOUT=1s"], || {
        let peer = meet();
        peer.establish().unwrap();
        say("connected", true);
        listen();
        (0..100).for_each(|_| drop(peer.start_send(0, vec![0; 8000])));
        let silence = peer.failure().wait_timeout(Duration::from_secs(3));
        assert_eq!(silence.unwrap_err().kind(), ErrorKind::TimedOut);
        say("alive", true);
        say("failure", peer.failure().wait().unwrap());
    });
    acquaint(&server, &client);
    client.hear("connected");
    server.stop();
    client.tell("");
    client.hear("alive");
    filter(&far, "drop");
    assert!(client.hear("failure").contains("FERRULE_KEEPALIVE_TIMEOUT"), "{client}");
}

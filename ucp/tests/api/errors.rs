use crate::rig::*;
use std::time::Duration;
use ucp::{Address, Context, Error, ErrorKind};

#[track_caller]
fn assert_says(error: Error, kind: ErrorKind, words: &[&str]) {
    assert!(
        error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)),
        "{error:?}"
    );
}

#[test]
fn a_misspelt_transport_or_a_missing_device_names_the_choices() {
    let open = |changes: &[_]| Context::with_settings(&settings(changes)).unwrap_err();
    assert_says(open(&[("TLS", "tpc")]), ErrorKind::InvalidInput, &["'tpc'", "'tcp'", "self, shm"]);
    assert_says(
        open(&[("TLS", "tcp"), ("NET_DEVICES", "none9")]),
        ErrorKind::NoDevice,
        &["none9", "lo"],
    );
}

/// The kernel would grant such a file, and kill a process once too much of it had been touched.
#[test]
fn a_region_is_refused_where_private_memory_would_be() {
    const LEN: usize = 1 << 44;
    let has_room = Vec::<u8>::new().try_reserve_exact(LEN).is_ok();
    each_transport_with(&[], |context| {
        let refusal = context.allocate(LEN, ucp::Access::ReadWrite).err().map(|why| why.kind());
        assert_eq!(refusal, (!has_room).then_some(ErrorKind::OutOfMemory));
    });
}

#[test]
fn a_damaged_address_is_refused() {
    assert_says(
        Address::from_bytes(&[7; Address::LEN]).unwrap_err(),
        ErrorKind::InvalidAddress,
        &["damaged"],
    );
    assert_says(
        Address::from_bytes(&[7; 3]).unwrap_err(),
        ErrorKind::InvalidAddress,
        &["112", "3"],
    );
}

#[test]
fn a_worker_that_is_gone_is_unreachable() {
    each_transport_with(&[("CONNECT_TIMEOUT", "1s")], |context| {
        let address = context.worker().unwrap().address().clone();
        let endpoint = context.worker().unwrap().connect(&address).unwrap();
        let error = endpoint.start_send(1, b"").wait_timeout(PATIENCE).unwrap_err();
        assert!(
            error
                .to_string()
                .contains(&format!("cannot reach worker {:016x}", address.worker_id())),
            "{error}"
        );
        assert_eq!(endpoint.failure().now(), Some(error));
        endpoint.close().unwrap();
    });
}

#[test]
fn an_oversized_header_is_refused() {
    each_pair(|pair| {
        assert_says(
            pair.to_bob.send_active(1, &[0; 8193], &[]).unwrap_err(),
            ErrorKind::LimitExceeded,
            &["8192", "8193"],
        );
    });
}

#[test]
fn a_scope_ends_when_any_of_its_operations_fails() {
    each_transport_with(&[("CONNECT_TIMEOUT", "1s")], |context| {
        let (worker, gone) = (context.worker().unwrap(), context.worker().unwrap());
        let to_nobody = worker.connect(gone.address()).unwrap();
        drop(gone);
        let mut answer = [0; 8];
        let exchange = worker.scope(|scope| {
            scope.recv(7, &mut answer);
            scope.send(&to_nobody, 7, b"question");
            Ok(())
        });
        assert!(exchange.unwrap_err().to_string().contains("cannot reach worker"));
    });
}

#[test]
fn a_scope_refuses_the_ticket_of_another() {
    each_pair(|pair| {
        (1..=2).for_each(|tag| drop(pair.to_bob.start_send(tag, b"")));
        let refusal = pair.bob.scope(|outer| {
            let ticket = outer.recv(1, &mut []);
            pair.bob.scope(|inner| {
                inner.recv(2, &mut []);
                inner.wait(ticket)
            })
        });
        assert_says(refusal.unwrap_err(), ErrorKind::InvalidInput, &["another scope's"]);
    });
}

/// Over `self`, the wait's one poll matches the message, and the poll after the cancel ends it.
#[test]
fn a_receive_that_is_truncated_at_its_time_out_says_so() {
    let settings = settings(&[("TLS", "self"), ("ASYNC_PROGRESS", "n")]);
    let worker = Context::with_settings(&settings).unwrap().worker().unwrap();
    let to_itself = worker.connect(worker.address()).unwrap();
    to_itself.establish().unwrap();
    let send = || drop(to_itself.start_send(1, vec![0; 1 << 20]));

    let receiving = worker.start_recv(1, vec![0; 1 << 19]);
    send();
    assert_eq!(receiving.wait_timeout(Duration::ZERO).unwrap_err().kind(), ErrorKind::Truncated);

    let mut buffer = vec![0; 1 << 19];
    let scoped = worker.scope(|scope| {
        let receiving = scope.recv(1, &mut buffer);
        send();
        scope.wait_timeout(receiving, Duration::ZERO)
    });
    assert_eq!(scoped.unwrap_err().kind(), ErrorKind::Truncated);
}

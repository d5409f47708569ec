//! A device that refuses to post, as one does that is being reset.

use super::*;
use std::cell::Cell;

/// Exchanges a message each way, then puts and gets its bytes. Says whether nothing has failed.
fn exchange(cluster: &Cluster<2>, peers: &[Endpoint; 2], tag: u64, len: usize) -> bool {
    let ((memory, key), bytes) = (cluster.expose(1, len), pattern(tag, 0, len));
    let sends = peers.each_ref().map(|peer| peer.start_send_sync(tag, bytes));
    let receives = cluster.workers.each_ref().map(|it| it.start_recv(tag, vec![0; len]));
    let puts =
        [8; 20].into_iter().chain([len]).map(|len| peers[0].post_put(&key, 0, &bytes[..len]));
    let (puts, flush) = (Vec::from_iter(puts), peers[0].start_flush());
    cluster.until(|| sends.iter().chain(&puts).all(|it| it.is_complete()) && flush.is_complete());
    let mut is_sound = flush.wait().is_ok();
    assert!(!is_sound || memory.to_vec() == bytes);

    let gets = [(); 3].map(|()| peers[0].start_get(&key, 0, vec![0; len]));
    cluster.until(|| gets.iter().all(|get| get.is_complete()));
    for get in gets {
        is_sound &= get.wait().inspect(|got| assert!(got == bytes)).is_ok();
    }
    for (send, mut receive) in sends.into_iter().rev().zip(receives) {
        if send.wait().is_err() {
            receive.cancel();
        }
        cluster.until(|| receive.is_complete());
        is_sound &= receive.wait().inspect(|(_, got)| assert!(got == bytes)).is_ok();
    }
    is_sound
}

#[test]
fn every_request_ends_whichever_post_is_refused() {
    for posts in 0.. {
        let has_refused = Cell::new(false);
        on_each::<2>(&[], |cluster| {
            cluster.fabric.refuse_after(posts);
            let peers = [cluster.connect(0, 1), cluster.connect(1, 0)];
            for (tag, len) in (0..).zip([8, 8, 8000, 100_000, 100_000]) {
                assert!(exchange(cluster, &peers, tag, len) || cluster.fabric.has_refused());
            }
            let closes = peers.map(Endpoint::start_close);
            cluster.until(|| closes.iter().all(|close| close.is_complete()));
            has_refused.set(has_refused.get() | cluster.fabric.has_refused());
        });
        if !has_refused.get() {
            return assert!(posts > 50);
        }
    }
}

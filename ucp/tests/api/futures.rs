use crate::rig::*;
use bytes::{Bytes, BytesMut};
use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf};
use tokio::runtime::Builder;
use ucp::{Access, Multi, Request};

/// Is set by a wake-up.
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// The least that an executor can be. It polls only when woken.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Notify(mpsc::Sender<()>);
    impl Wake for Notify {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let ((notify, woken), mut future) = (mpsc::channel(), pin!(future));
    let waker = Waker::from(Arc::new(Notify(notify)));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => woken.recv_timeout(PATIENCE).expect("a wake-up"),
        }
    }
}

#[test]
fn any_executor_can_await_any_kind_of_buffer() {
    each_pair(|pair| {
        let memory = pair.bob.context().allocate(1 << 20, Access::ReadWrite).unwrap();
        let exchange = async {
            let sending = pair.to_bob.start_send(1, Bytes::from(payload(1, 1 << 20)));
            let (_, slice) = pair.bob.start_recv(1, memory.clone()).await?;
            sending.await?;
            let sending = pair.to_alice.start_send(2, slice);
            assert_eq!(pair.alice.probe(2).await?.len, 1 << 20);
            let (_, bytes) = pair.alice.start_recv(2, BytesMut::zeroed(1 << 20)).await?;
            sending.await?;
            Ok::<_, ucp::Error>(bytes)
        };
        assert!(block_on(exchange).unwrap() == payload(1, 1 << 20));
    });
}

#[test]
fn a_task_is_woken_when_its_receive_is_cancelled_even_after_a_timed_wait() {
    each_pair(|pair| {
        let (flag, mut receiving) = (Arc::new(Flag(true.into())), pair.bob.start_recv(1, vec![0]));
        while flag.0.swap(false, SeqCst) {
            let waker = Waker::from(flag.clone());
            assert!(Pin::new(&mut receiving).poll(&mut Context::from_waker(&waker)).is_pending());
        }
        assert!(!receiving.completes_within(Duration::ZERO));
        receiving.cancel();
        assert!(flag.0.load(SeqCst) && receiving.is_complete());
    });
}

#[test]
fn a_task_that_never_has_to_sleep_lets_others_run() {
    let context =
        ucp::Context::with_settings(&settings(&[("TLS", "self"), ("ASYNC_PROGRESS", "n")]));
    let worker = context.unwrap().worker().unwrap();
    let to_itself = worker.connect(worker.address()).unwrap();
    to_itself.establish().unwrap();
    let mut busy = pin!(async {
        for _ in 0..100 {
            let receiving = worker.start_recv(1, vec![0]);
            to_itself.send(1, &[7]).unwrap();
            assert_eq!(receiving.await.unwrap().1, [7]);
        }
    });
    let mut turns = 0;
    block_on(poll_fn(|task| {
        turns += 1;
        busy.as_mut().poll(task)
    }));
    assert!(turns > 5, "{turns}");
}

/// Makes the `pass` of a task until one ends with no wake-up.
fn assert_comes_to_rest(pair: &Pair, mut pass: impl FnMut(&mut Context<'_>)) {
    let woken = Arc::new(Flag(true.into()));
    let waker = Waker::from(woken.clone());
    pair.until(|| {
        woken.0.store(false, SeqCst);
        pass(&mut Context::from_waker(&waker));
        !woken.0.load(SeqCst)
    });
}

#[test]
fn a_task_that_joins_many_receives_sleeps() {
    each_pair(|pair| {
        let mut receives = Vec::from_iter((0..40).map(|tag| pair.bob.start_recv(tag, vec![0])));
        assert_comes_to_rest(pair, |task| {
            assert!(receives.iter_mut().all(|it| Pin::new(it).poll(task).is_pending()));
        });
    });
}

#[test]
fn a_task_sleeps_though_each_pass_finds_what_is_always_there() {
    each_pair(|pair| {
        let mut ended = pin!(pair.bob.connect(pair.alice.address()).unwrap().into_stream());
        let closing = pair.alice.connect(pair.bob.address()).unwrap();
        closing.establish().and_then(|()| closing.close()).unwrap();
        let mut read = |task: &mut Context<'_>| {
            futures_io::AsyncRead::poll_read(ended.as_mut(), task, &mut [0]).map(Result::unwrap)
        };
        assert_eq!(block_on(poll_fn(&mut read)), 0);
        pair.to_bob.send(1, &[7]).unwrap();
        pair.bob.probe(1).wait_timeout(PATIENCE).unwrap();
        let mut silent = pair.bob.start_recv(2, vec![0]);
        assert_comes_to_rest(pair, |task| {
            assert!(read(task).is_ready() && pin!(pair.bob.probe(1)).poll(task).is_ready());
            assert!(Pin::new(&mut silent).poll(task).is_pending());
        });
    });
}

#[test]
fn a_busy_task_stays_awake_beside_a_sleeper_and_does_not_strand_it() {
    each_pair(|pair| {
        let [busy, idle] = [(); 2].map(|()| Arc::new(Flag(true.into())));
        let poll = |request: &mut Request<_, Vec<u8>>, task: &Arc<Flag>| {
            task.0.store(false, SeqCst);
            Pin::new(request).poll(&mut Context::from_waker(&task.clone().into())).is_ready()
        };
        let [mut served, mut abandoned, mut asleep] =
            [1, 2, 3].map(|tag| pair.bob.start_recv(tag, vec![0]));
        pair.to_bob.send(1, &[7]).unwrap();
        pair.until(|| poll(&mut served, &busy));
        while idle.0.load(SeqCst) {
            assert!(!poll(&mut asleep, &idle));
        }
        for _ in 0..100 {
            assert!(!poll(&mut abandoned, &busy) && busy.0.load(SeqCst));
        }
        pair.to_bob.send(3, &[7]).unwrap();
        let deadline = Instant::now() + PATIENCE;
        while !idle.0.load(SeqCst) {
            assert!(Instant::now() < deadline, "a lost wake-up");
            pair.alice.progress();
        }
    });
}

#[test]
fn a_dropped_send_keeps_its_buffer_until_it_has_arrived() {
    each_pair(|pair| {
        let bytes: Arc<[u8]> = payload(2, 1 << 20).into();
        drop(pair.to_bob.start_send(1, bytes.clone()));
        assert_eq!(Arc::strong_count(&bytes), 2);
        assert!(pair.finish(pair.bob.start_recv(1, vec![0; 1 << 20])).unwrap().1 == bytes[..]);
        pair.until(|| Arc::strong_count(&bytes) == 1);
    });
}

#[test]
fn a_dropped_send_keeps_its_buffer_though_its_waker_panics() {
    struct Bomb;
    impl Wake for Bomb {
        fn wake(self: Arc<Self>) {}
    }
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("as planned");
        }
    }
    each_transport_with(&[("ASYNC_PROGRESS", "n")], |context| {
        let (pair, bytes) = (pair(context), Arc::<[u8]>::from(payload(2, 1 << 20)));
        pair.finish(pair.to_bob.start_establish()).unwrap();
        let mut sending = pair.to_bob.start_send(1, bytes.clone());
        let bomb = Arc::new(Bomb);
        while Arc::strong_count(&bomb) == 1 {
            let waker = Waker::from(bomb.clone());
            assert!(Pin::new(&mut sending).poll(&mut Context::from_waker(&waker)).is_pending());
        }
        drop(bomb);
        assert!(catch_unwind(AssertUnwindSafe(|| drop(sending))).is_err());
        assert_eq!(Arc::strong_count(&bytes), 2);
        assert!(pair.finish(pair.bob.start_recv(1, vec![0; 1 << 20])).unwrap().1 == bytes[..]);
        pair.until(|| Arc::strong_count(&bytes) == 1);
    });
}

#[test]
fn forgotten_requests_keep_their_buffers_and_complete() {
    each_pair(|pair| {
        let memory = pair.bob.context().allocate(1 << 20, Access::ReadWrite).unwrap();
        std::mem::forget(pair.bob.start_recv(1, memory.clone()));
        std::mem::forget(pair.to_bob.start_send(1, payload(5, 1 << 20).into_boxed_slice()));
        pair.until(|| memory.to_vec() == payload(5, 1 << 20));
    });
}

#[test]
fn a_stream_has_the_traits_of_the_futures_crates() {
    use futures_io::{AsyncRead, AsyncWrite};
    each_transport(|context| {
        let Pair { alice: _alice, to_bob, to_alice, .. } = pair(context);
        let (mut writer, mut reader) = (pin!(to_bob.into_stream()), pin!(to_alice.into_stream()));
        let written = block_on(poll_fn(|task| AsyncWrite::poll_write(writer.as_mut(), task, b"x")));
        assert_eq!(written.unwrap(), 1);
        block_on(poll_fn(|task| AsyncWrite::poll_close(writer.as_mut(), task))).unwrap();
        for expected in [&b"x"[..], b""] {
            let mut bytes = [0; 8];
            let read = poll_fn(|task| AsyncRead::poll_read(reader.as_mut(), task, &mut bytes));
            let len = block_on(read).unwrap();
            assert_eq!(&bytes[..len], expected);
        }
    });
}

#[test]
fn a_streams_reader_is_woken_only_for_its_own_bytes_and_its_end() {
    each_transport(|context| {
        let pair = pair(context);
        let writer = pair.alice.connect(pair.bob.address()).unwrap();
        let mut stream = pin!(pair.bob.connect(pair.alice.address()).unwrap().into_stream());
        let (woken, mut byte) = (Arc::new(Flag(false.into())), [0]);
        let mut read = || loop {
            woken.0.store(false, SeqCst);
            let waker = woken.clone().into();
            let task = &mut Context::from_waker(&waker);
            match futures_io::AsyncRead::poll_read(stream.as_mut(), task, &mut byte) {
                Poll::Ready(len) => break Some(byte[..len.unwrap()].to_vec()),
                Poll::Pending if woken.0.load(SeqCst) => {}
                Poll::Pending => break None,
            }
        };
        assert_eq!(read(), None);
        for _ in 0..10 {
            pair.to_bob.stream_send(b"other").unwrap();
            pair.finish(pair.to_alice.start_stream_recv(vec![0; 5])).unwrap();
        }
        assert!(!woken.0.load(SeqCst));

        writer.stream_send(b"x").unwrap();
        pair.until(|| woken.0.load(SeqCst));
        assert_eq!((read(), read()), (Some(b"x".into()), None));
        drop(writer);
        pair.until(|| woken.0.load(SeqCst));
        assert_eq!(read(), Some(Vec::new()));
    });
}

#[test]
fn shutting_a_stream_down_wakes_its_reader() {
    use futures_io::{AsyncRead, AsyncWrite};
    each_transport(|context| {
        let Pair { to_bob, to_alice: _stays_open, .. } = pair(context);
        to_bob.establish().unwrap();
        let (mut stream, woken) = (pin!(to_bob.into_stream()), Arc::new(Flag(false.into())));
        let waker = woken.clone().into();
        let mut reader = std::task::Context::from_waker(&waker);
        assert!(AsyncRead::poll_read(stream.as_mut(), &mut reader, &mut [0]).is_pending());
        block_on(poll_fn(|task| AsyncWrite::poll_close(stream.as_mut(), task))).unwrap();
        assert!(woken.0.load(SeqCst));
    });
}

#[test]
fn a_dropped_receive_discards_the_message_that_it_had_matched() {
    each_pair(|pair| {
        let sending = pair.to_bob.start_send(1, payload(3, 8 << 20));
        pair.until(|| pair.bob.probe(1).now().is_some());
        drop(pair.bob.start_recv(1, vec![0; 8 << 20]));
        pair.finish(sending).unwrap();
        assert_eq!(pair.bob.probe(1).now(), None);
    });
}

fn on_tokio<F: Future>(test: impl Fn(Pair<Multi>) -> F) {
    for (threads, is_attached) in [(1, true), (2, true), (2, false)] {
        each_transport(|context| {
            let runtime =
                Builder::new_multi_thread().worker_threads(threads).enable_all().build().unwrap();
            runtime.block_on(async {
                let pair =
                    Pair::of(context.shared_worker().unwrap(), context.shared_worker().unwrap());
                for worker in [&pair.alice, &pair.bob].into_iter().filter(|_| is_attached) {
                    worker.attach_to_tokio().unwrap();
                }
                tokio::time::timeout(PATIENCE, test(pair)).await.unwrap();
            });
        });
    }
}

#[test]
fn many_tasks_wait_on_one_worker() {
    on_tokio(async |pair| {
        let (pair, mut tasks) = (Arc::new(pair), tokio::task::JoinSet::new());
        for (tag, is_alice) in (0..20).flat_map(|tag| [(tag, true), (tag, false)]) {
            let pair = pair.clone();
            tasks.spawn(async move {
                let peer = if is_alice { &pair.to_bob } else { &pair.to_alice };
                for turn in 0..40 {
                    match (turn % 2 == 0) == is_alice {
                        true => drop(peer.start_send(tag, vec![turn]).await.unwrap()),
                        false => assert_eq!(
                            peer.worker().start_recv(tag, vec![0]).await.unwrap().1,
                            [turn]
                        ),
                    }
                }
            });
        }
        tasks.join_all().await;
    });
}

#[test]
fn a_task_is_woken_after_the_last_to_sleep_has_stopped_waiting() {
    on_tokio(|pair| async move {
        for _ in 0..20 {
            let early = tokio::spawn(pair.bob.start_recv(1, vec![0]));
            let late = tokio::spawn(pair.bob.start_recv(2, vec![0]));
            for (tag, receiving) in [(2, late), (1, early)] {
                pair.to_bob.start_send(tag, b"x").await.unwrap();
                assert_eq!(receiving.await.unwrap().unwrap().1, b"x");
            }
        }
    });
}

#[test]
fn a_stream_has_tokios_traits() {
    on_tokio(async |Pair { alice: _alice, to_bob, to_alice, .. }| {
        let writer = tokio::spawn(async move {
            let mut stream = to_bob.into_stream();
            stream.write_all(&payload(4, 3_000_000)).await.unwrap();
            stream.shutdown().await.unwrap();
            stream.read_u8().await
        });
        let mut bytes = Vec::new();
        to_alice.into_stream().read_to_end(&mut bytes).await.unwrap();
        assert!(bytes == payload(4, 3_000_000));
        assert_eq!(writer.await.unwrap().unwrap_err().kind(), std::io::ErrorKind::BrokenPipe);
    });
}

#[test]
fn a_task_whose_futures_are_always_ready_lets_the_others_run() {
    each_pair(|pair| {
        let memory = pair.bob.context().allocate(8, Access::ReadWrite).unwrap();
        let key = pair.alice.context().unpack_key(&memory.pack_key()).unwrap();
        pair.finish(pair.to_bob.start_establish()).unwrap();
        let spins = async {
            for _ in 0..1000 {
                if pair.to_bob.start_get(&key, 0, vec![0]).await.unwrap() == [1] {
                    return true;
                }
            }
            false
        };
        let sets = async { memory.write(0, &[1]).unwrap() };
        assert!(block_on(async { tokio::join!(biased; spins, sets) }).0);
    });
}

#[test]
fn a_receive_that_has_its_message_is_never_pending() {
    each_pair(|pair| {
        for tag in 0..300 {
            pair.finish(pair.to_bob.start_send(tag, vec![0])).unwrap();
            pair.until(|| pair.bob.probe(tag).now().is_some());
            let receiving = pin!(pair.bob.start_recv(tag, vec![0]));
            assert!(receiving.poll(&mut Context::from_waker(Waker::noop())).is_ready());
        }
    });
}

#[test]
fn a_queue_that_is_never_empty_yields_and_still_wins_a_select() {
    each_pair(|pair| {
        for tag in [1, 2] {
            pair.finish(pair.to_bob.start_send(tag, vec![0])).unwrap();
        }
        pair.until(|| pair.bob.probe(2).now().is_some());
        let has_yielded = AtomicBool::new(false);
        let looks = async {
            for _ in 0..300 {
                tokio::select! {
                    biased;
                    _ = pair.bob.probe(1) => {}
                    _ = pair.bob.probe(2) => panic!("the second has won"),
                }
            }
            has_yielded.load(SeqCst)
        };
        assert!(
            block_on(async {
                tokio::join!(biased; looks, async { has_yielded.store(true, SeqCst) })
            })
            .0
        );
    });
}

#[test]
fn a_read_writes_no_more_of_a_buffer_than_it_fills() {
    on_tokio(async |Pair { to_bob, to_alice, .. }| {
        let (mut room, mut reader) = ([MaybeUninit::uninit(); 1000], to_alice.into_stream());
        let mut buffer = ReadBuf::uninit(&mut room);
        to_bob.start_stream_send(b"brief".to_vec()).await.unwrap();
        poll_fn(|context| Pin::new(&mut reader).poll_read(context, &mut buffer)).await.unwrap();
        assert_eq!(buffer.initialized(), b"brief");
    });
}

#[test]
fn a_task_is_woken_to_deliver_the_ends_of_dropped_requests_once_they_pile_up() {
    each_pair(|pair| {
        let (flag, mut idle) = (Arc::new(Flag(true.into())), pair.alice.start_recv(1, vec![0]));
        let doomed = pair.alice.connect(pair.bob.address()).unwrap();
        let sends = Vec::from_iter((0..1000).map(|_| doomed.start_send_sync(2, vec![0])));
        while flag.0.swap(false, SeqCst) {
            let waker = Waker::from(flag.clone());
            assert!(Pin::new(&mut idle).poll(&mut Context::from_waker(&waker)).is_pending());
        }
        doomed.abort();
        drop(sends);
        let start = Instant::now();
        while !flag.0.load(SeqCst) {
            drop(pair.alice.start_recv(3, vec![0]));
            assert!(start.elapsed() < PATIENCE);
        }
    });
}

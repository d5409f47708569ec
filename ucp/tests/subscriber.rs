//! A program's `tracing` subscriber. One test, since having set one is global.

use std::sync::mpsc::{Sender, channel};
use std::time::Duration;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};
use ucp::{Context, Multi, Settings, Worker};

const PATIENCE: Duration = Duration::from_secs(60);

/// Uses the worker that logs, and then panics.
struct Meddler(Worker<Multi>, Sender<String>);

impl Subscriber for Meddler {
    fn event(&self, event: &Event<'_>) {
        self.0.dump();
        let _ = self.1.send(format!("{event:?}"));
        std::panic::resume_unwind(Box::new(()));
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn a_subscriber_may_use_the_worker_and_panic() {
    let mut settings = Settings::default();
    settings.set("TLS", "shm").unwrap();
    let context = Context::with_settings(&settings).unwrap();
    let (worker, (report, reports)) = (context.shared_worker().unwrap(), channel());
    tracing::subscriber::set_global_default(Meddler(worker.clone(), report)).unwrap();
    for _ in 0..3 {
        let peer = context.worker().unwrap();
        let endpoint = worker.connect(peer.address()).unwrap();
        endpoint.start_establish().wait_timeout(PATIENCE).unwrap();
        while !reports.recv_timeout(PATIENCE).unwrap().contains("connected over shm") {}
    }
}

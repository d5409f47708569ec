//! Pairs of workers, payloads, and waits that end.

use std::time::{Duration, Instant};
use ucp::{Context, Endpoint, Request, Settings, Single, Threading, Worker};

/// Only a hang reaches it, even under emulation.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Sizes on both sides of every protocol's border.
pub const SIZES: [usize; 12] = [0, 1, 8, 46, 47, 57, 1000, 8192, 8500, 40_000, 300_000, 3_000_001];

/// The environment's settings, on loopback unless it names a device, and then `changes`.
pub fn settings(changes: &[(&str, &str)]) -> Settings {
    let mut settings = Settings::from_env().unwrap();
    if std::env::var_os("UCX_NET_DEVICES").is_none() {
        settings.set("NET_DEVICES", "lo").unwrap();
    }
    for (name, value) in changes {
        settings.set(name, value).unwrap();
    }
    settings
}

/// Runs `test` with a context for each transport.
pub fn each_transport_with(changes: &[(&str, &str)], test: impl Fn(&Context)) {
    let chosen = std::env::var("UCX_TLS").map(|chosen| vec![chosen]);
    for transports in chosen.unwrap_or(vec!["shm,self".into(), "tcp,self".into()]) {
        println!("UCX_TLS={transports}");
        let settings = settings(&[&[("TLS", &transports[..])], changes].concat());
        test(&Context::with_settings(&settings).unwrap());
    }
}

pub fn each_transport(test: impl Fn(&Context)) {
    each_transport_with(&[], test);
}

/// Two workers, with an endpoint each way. While a test waits on one, the async thread serves the other.
pub struct Pair<M: Threading = Single> {
    pub alice: Worker<M>,
    pub bob: Worker<M>,
    pub to_bob: Endpoint<M>,
    pub to_alice: Endpoint<M>,
}

impl<M: Threading> Pair<M> {
    pub fn of(alice: Worker<M>, bob: Worker<M>) -> Self {
        let to_bob = alice.connect(bob.address()).unwrap();
        let to_alice = bob.connect(alice.address()).unwrap();
        Self { alice, bob, to_bob, to_alice }
    }

    /// Calls progress on both until `is_done`.
    #[track_caller]
    pub fn until(&self, mut is_done: impl FnMut() -> bool) {
        let start = Instant::now();
        while !is_done() {
            if !(self.alice.progress() | self.bob.progress()) {
                std::thread::yield_now();
            }
            assert!(
                start.elapsed() < PATIENCE,
                "stalled:\n{}{}",
                self.alice.dump(),
                self.bob.dump()
            );
        }
    }

    /// The result of a request of either worker.
    #[track_caller]
    pub fn finish<T, B: Send>(&self, request: Request<T, B, M>) -> Result<T, ucp::Failed<B>> {
        self.until(|| request.is_complete());
        request.wait()
    }
}

pub fn each_pair(test: impl Fn(&Pair)) {
    each_transport(|context| test(&pair(context)));
}

pub fn pair(context: &Context) -> Pair {
    Pair::of(context.worker().unwrap(), context.worker().unwrap())
}

/// Bytes that differ with `seed` and do not repeat at any power of two.
pub fn payload(seed: u64, len: usize) -> Vec<u8> {
    let mut period = [0; 4099];
    fastrand::Rng::with_seed(seed).fill(&mut period[..len.min(4099)]);
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

//! Two workers on one thread, so that a message costs its instructions and no cache misses.

use ucp::{Access, Atomic, Context, Endpoint, Memory, RemoteKey, Result, Settings, Worker};

const TAG: u64 = 1;
const PAYLOAD: &[u8; 8] = b"8 bytes.";

/// The two halves of a short operation, which a benchmark may wrap in a counter.
pub trait Halves {
    fn origin<T>(&self, work: impl FnOnce() -> T) -> T {
        work()
    }

    fn target<T>(&self, work: impl FnOnce() -> T) -> T {
        work()
    }
}

#[derive(Clone, Copy)]
pub enum Operation {
    Expected,
    Unexpected,
    Active,
    Put,
    FetchAdd,
}

pub const OPERATIONS: [(&str, Operation); 5] = [
    ("tag, expected", Operation::Expected),
    ("tag, unexpected", Operation::Unexpected),
    ("active message", Operation::Active),
    ("put", Operation::Put),
    ("fetch-and-add", Operation::FetchAdd),
];

pub struct Pair {
    pub to_target: Endpoint,
    pub target: Worker,
    buffer: Vec<u8>,
    key: RemoteKey,
    _region: Memory,
}

impl Pair {
    /// Connected over shared memory.
    pub fn new() -> Result<Self> {
        let mut settings = Settings::default();
        // Otherwise the async thread would do some of the work, out of sight.
        let context =
            Context::with_settings(settings.set("TLS", "shm")?.set("ASYNC_PROGRESS", "n")?)?;
        let (origin, target) = (context.worker()?, context.worker()?);
        let to_target = origin.connect(target.address())?;
        let establishing = to_target.start_establish();
        while !establishing.is_complete() {
            origin.progress();
            target.progress();
        }
        establishing.wait()?;
        let region = context.allocate(PAYLOAD.len(), Access::ReadWrite)?;
        let key = context.unpack_key(&region.pack_key())?;
        Ok(Self { to_target, target, buffer: PAYLOAD.into(), key, _region: region })
    }

    /// Sends 8 bytes. A sender that is out of credit gets it from the target, on this very thread.
    #[inline(always)]
    pub fn send(&self, tag: u64) -> Result<()> {
        self.finish(self.to_target.start_send(tag, PAYLOAD))
    }

    #[inline(always)]
    fn finish<B: Send>(&self, sending: ucp::Sending<B>) -> Result<()> {
        while !sending.is_complete() {
            self.target.progress();
            self.to_target.worker().progress();
        }
        Ok(sending.wait().map(drop)?)
    }

    /// Carries out one operation, from start to finish.
    #[inline(always)]
    pub fn run(&mut self, operation: Operation, halves: &impl Halves) -> Result<()> {
        match operation {
            Operation::Expected => {
                let buffer = std::mem::take(&mut self.buffer);
                let receiving = halves.target(|| self.target.start_recv(TAG, buffer));
                halves.origin(|| self.send(TAG))?;
                self.buffer = halves.target(|| receiving.wait())?.1;
            }
            Operation::Unexpected => {
                halves.origin(|| self.send(TAG))?;
                halves.target(|| {
                    while !self.target.progress() {}
                    self.target.recv(TAG, &mut self.buffer)
                })?;
            }
            Operation::Active => {
                halves.origin(|| self.finish(self.to_target.start_send_active(1, &[], PAYLOAD)))?;
                halves.target(|| {
                    while !self.target.progress() {}
                    self.target.next_active(1).wait().map(drop)
                })?;
            }
            Operation::Put => halves.origin(|| self.to_target.put(&self.key, 0, PAYLOAD))?,
            Operation::FetchAdd => {
                halves.origin(|| self.to_target.atomic(&self.key, 0, Atomic::Add(1u64)))?;
            }
        }
        Ok(())
    }
}

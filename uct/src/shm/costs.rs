//! What the two ways to move a large message cost on this machine.
//!
//! The price of a system call and of pinning a page varies tenfold between kernels, hypervisors and
//! processors, so it is measured once in each process, on its own memory, in about 0.2 ms.

use super::process::Process;
use crate::Cost;
use std::hint::black_box;
use std::ops::RangeInclusive;
use std::sync::LazyLock;
use std::time::Instant;

const SAMPLE: usize = 64 << 10;
/// A message's trip between two cores, and each byte's, which one thread cannot measure.
const CROSSING: Cost = Cost { fixed: 250.0, per_byte: 0.05 };
/// A shared copy makes four calls: each side's copy and its check that the other is alive. With
/// the caches and predictors that they leave cold, they cost about this many of the measured one.
const CALLS: f64 = 6.5;

/// What a lone record costs in local copies, between near cores and between far ones.
const LONE_COPIES: (f64, f64) = (2.5, 8.0);
/// A shorter get is always quicker by message.
const MIN_GET_NOW: usize = 2048;
/// Beyond this, two cores that copy through the ring in turn beat one that reads.
const MAX_GET_NOW: usize = 96 << 10;

/// What cross-memory attach costs.
pub struct Attaching {
    /// With each side copying half.
    pub get: Cost,
    /// The lengths that one call reads sooner than a request and its answer bring them.
    pub get_now: RangeInclusive<usize>,
}

/// The nanoseconds of a byte's copy.
static COPY: LazyLock<f64> = LazyLock::new(|| {
    let (source, mut target) = (vec![1u8; SAMPLE], vec![0u8; SAMPLE]);
    per_byte(quickest(|| black_box(&mut target).copy_from_slice(&source)))
});

/// Only a process that may attach is to measure these.
pub static ATTACHING: LazyLock<Attaching> = LazyLock::new(|| {
    let (source, mut target, me) = (vec![1u8; SAMPLE], vec![0u8; SAMPLE], Process::this());
    // If the call is refused it looks cheap, and the first use falls back on messages.
    let [call, attach] = [1, SAMPLE]
        .map(|len| quickest(|| drop(me.read(source.as_ptr() as u64, (&mut target[..len]).into()))));
    Attaching::new(call, *COPY, per_byte(attach - call))
});

/// Through the ring, where the sender's copy overlaps the receiver's.
pub fn sending() -> Cost {
    Cost { per_byte: CROSSING.per_byte + *COPY, ..CROSSING }
}

impl Attaching {
    /// From the nanoseconds of one call, of a byte's copy, and of a byte's cross-memory attach.
    fn new(call: f64, copy: f64, attach: f64) -> Self {
        let (near, far) = (LONE_COPIES.0 * copy, LONE_COPIES.1 * copy);
        // Reading directly must gain more between far cores than it loses between near ones.
        let gain = if far - attach > attach - near { far - attach } else { 0.0 };
        Self {
            get: Cost { fixed: CALLS * call, per_byte: attach / 2.0 },
            get_now: ((call / gain) as usize).clamp(MIN_GET_NOW, MAX_GET_NOW)..=MAX_GET_NOW,
        }
    }
}

fn per_byte(time: f64) -> f64 {
    time.max(0.0) / SAMPLE as f64
}

/// In nanoseconds. The best of a few tries leaves out page faults and preemption.
fn quickest(mut work: impl FnMut()) -> f64 {
    let time = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_nanos() as f64
    };
    (0..6).map(time).fold(f64::INFINITY, f64::min)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quicker_a_copy_is_beside_the_call_the_longer_the_gets_that_go_by_message() {
        let from = |copy| *Attaching::new(1000.0, copy, 0.125).get_now.start();
        assert_eq!([0.5, 0.046875, 0.02, 0.0].map(from), [2048, 4000, 96 << 10, 96 << 10]);
    }
}

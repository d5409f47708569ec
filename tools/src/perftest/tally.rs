//! What a thread counts while it runs, and the figures that come of it.

use super::player::Role;
use super::spec::{Length, Spec, Test};
use hdrhistogram::Histogram;
use serde::Serialize;
use std::time::{Duration, Instant};

/// The time that iterations took.
pub struct Tally {
    picoseconds: Histogram<u64>,
    iterations: u64,
    /// Over all threads, and exact, as the histogram is not.
    total: Duration,
    first: Instant,
    last: Instant,
}

impl Tally {
    pub fn start() -> Self {
        let an_hour = 3600 * 10u64.pow(12);
        let picoseconds = Histogram::new_with_bounds(1, an_hour, 3).expect("the bounds are valid");
        let now = Instant::now();
        Self { picoseconds, iterations: 0, total: Duration::ZERO, first: now, last: now }
    }

    fn elapsed(&self) -> Duration {
        self.last - self.first
    }

    /// Shares the time since the last mark equally among `iterations`, and returns it.
    pub fn mark(&mut self, iterations: u64) -> Duration {
        let now = Instant::now();
        let took = now - std::mem::replace(&mut self.last, now);
        let each = (took.as_nanos() as u64).saturating_mul(1000) / iterations;
        self.picoseconds.saturating_record_n(each, iterations);
        self.iterations += iterations;
        self.total += took;
        took
    }

    /// How much of `length` has passed, in the unit of its total.
    pub fn spent(&self, length: Length) -> u64 {
        match length {
            Length::Iterations(_) => self.iterations,
            Length::Time(_) => self.elapsed().as_micros() as u64,
        }
    }

    /// How many more iterations `length` allows.
    pub fn left(&self, length: Length) -> u64 {
        match length {
            Length::Iterations(count) => count - self.iterations,
            Length::Time(time) if self.elapsed() < time || self.iterations == 0 => u64::MAX,
            Length::Time(_) => 0,
        }
    }

    /// Adds the tally of a thread that ran beside this one. Threads that share a core may
    /// have taken turns, so the time runs from the first start to the last end.
    pub fn merge(mut self, other: Self) -> Self {
        self.picoseconds += other.picoseconds;
        self.iterations += other.iterations;
        self.total += other.total;
        (self.first, self.last) = (self.first.min(other.first), self.last.max(other.last));
        self
    }

    pub fn figures(&self, spec: &Spec, role: Role, rank: f64, transport: &'static str) -> Figures {
        // A ping-pong's latency is one way. A batch's is that of the whole batch.
        let trips = if spec.test.is_ping_pong() && role != Role::Both { 2.0 } else { 1.0 };
        let blocks = if spec.test.is_batch() { spec.slots as f64 } else { 1.0 };
        let nanoseconds = |picoseconds: f64| (picoseconds / trips).round() / 1e3;
        let at = |rank| nanoseconds(self.picoseconds.value_at_percentile(rank) as f64);
        let rate = self.iterations as f64 * trips * blocks / self.elapsed().as_secs_f64();
        Figures {
            test: spec.test,
            transport,
            size: spec.size(),
            threads: spec.threads,
            iterations: self.iterations,
            latency_ns: Latency {
                median: at(50.0),
                p99: at(99.0),
                mean: nanoseconds(self.total.as_secs_f64() * 1e12 / self.iterations as f64),
                rank,
                at_rank: at(rank),
            },
            bytes_per_second: (rate * spec.size() as f64).round(),
            messages_per_second: rate,
        }
    }
}

/// One test's result, as `--json` prints it.
#[derive(Serialize)]
pub struct Figures {
    pub test: Test,
    pub transport: &'static str,
    pub size: usize,
    pub threads: usize,
    pub iterations: u64,
    pub latency_ns: Latency,
    pub bytes_per_second: f64,
    pub messages_per_second: f64,
}

#[derive(Serialize)]
pub struct Latency {
    pub median: f64,
    pub p99: f64,
    pub mean: f64,
    pub rank: f64,
    pub at_rank: f64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_took_turns_are_not_counted_as_parallel() {
        let (zero, second) = (Instant::now(), Duration::from_secs(1));
        let ran = |from: u32| Tally {
            first: zero + second * from,
            last: zero + second * (from + 1),
            ..Tally::start()
        };
        assert_eq!(ran(1).merge(ran(0)).elapsed(), 2 * second);
    }
}

//! One test with every choice made, as the client sends it to the server.

use super::memory;
use super::options::{Flags, SWEEP, sizes};
use super::payload::Payload;
use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use std::{fmt, time::Duration};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Test {
    /// The latency of tag_lat beside the bandwidth of tag_bw
    Tag,
    /// Tagged ping-pong
    TagLat,
    /// Tagged messages, one way
    TagBw,
    /// Ping-pong with synchronous sends
    TagSyncLat,
    /// Synchronous sends, one way
    TagSyncBw,
    /// Ping-pong by writing and polling memory
    UcpPutLat,
    /// Remote writes
    UcpPutBw,
    /// Remote reads
    UcpGet,
    /// Atomic add
    UcpAdd,
    /// Atomic fetch-and-add
    UcpFadd,
    /// Atomic swap
    UcpSwap,
    /// Atomic compare-and-swap
    UcpCswap,
    /// Active-message ping-pong
    UcpAmLat,
    /// Active messages, one way
    UcpAmBw,
    /// Stream ping-pong
    StreamLat,
    /// A stream, one way
    StreamBw,
    /// Batches of remote writes
    BatchPut,
    /// Batches of remote reads
    BatchGet,
}

impl Test {
    pub fn is_ping_pong(self) -> bool {
        use Test::*;
        matches!(self, TagLat | TagSyncLat | UcpPutLat | UcpAmLat | StreamLat)
    }

    pub fn is_atomic(self) -> bool {
        matches!(self, Self::UcpAdd | Self::UcpFadd | Self::UcpSwap | Self::UcpCswap)
    }

    pub fn is_get(self) -> bool {
        matches!(self, Self::UcpGet | Self::BatchGet)
    }

    pub fn is_one_sided(self) -> bool {
        let is_put = matches!(self, Self::UcpPutLat | Self::UcpPutBw | Self::BatchPut);
        is_put || self.is_get() || self.is_atomic()
    }

    pub fn is_batch(self) -> bool {
        matches!(self, Self::BatchPut | Self::BatchGet)
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum ThreadMode {
    /// A worker for each thread, which only that thread may use
    #[default]
    Single,
    /// A worker for each thread, which may move between threads
    Serialized,
    /// One worker that all threads share
    Multi,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum Layout {
    #[default]
    Contig,
    Iov,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum ReceiveMode {
    /// Into the receiver's buffer
    #[default]
    Recv,
    /// In whatever pieces have arrived
    RecvData,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum WaitMode {
    /// Call progress in a loop
    #[default]
    Poll,
    /// Sleep until something happens
    Sleep,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Length {
    Iterations(u64),
    Time(Duration),
}

impl Length {
    /// In iterations or microseconds.
    pub fn total(self) -> u64 {
        match self {
            Self::Iterations(count) => count,
            Self::Time(time) => time.as_micros() as u64,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Spec {
    pub test: Test,
    /// The sizes of a message's parts.
    pub parts: Vec<usize>,
    pub length: Length,
    pub warmup: Length,
    /// How many buffers each thread has in flight: its window, or its batch.
    pub slots: usize,
    pub threads: usize,
    pub thread_mode: ThreadMode,
    pub layouts: [Layout; 2],
    pub wildcard: bool,
    pub unexpected: bool,
    pub receive_mode: ReceiveMode,
    pub wait_mode: WaitMode,
    pub header_size: usize,
    pub passive_target: bool,
    pub verify: bool,
    pub transport: Option<String>,
    pub device: Option<String>,
}

const MAX_SLOTS: usize = 1 << 20;
pub const MAX_THREADS: usize = 1024;
/// About what an operation in flight takes beside its block: a request, and places in queues.
const SLOT_OVERHEAD: usize = 400;

impl Spec {
    /// The tests that `flags` ask for: one, or one for each size of a sweep.
    pub fn plan(flags: &Flags, sides: usize) -> Result<Vec<Self>> {
        ensure!(!flags.synchronous, "in place of -S, use -t tag_sync_lat or -t tag_sync_bw");
        let sweep = match (&flags.sweep, &flags.size, flags.test) {
            (Some(sweep), ..) => sweep.clone(),
            (None, None, None) => sizes(SWEEP).map_err(|error| anyhow!(error))?,
            (None, size, _) => {
                let parts = size.as_ref().map_or(vec![8], |parts| parts.0.clone());
                return Ok(vec![Self::new(flags, sides, parts, Duration::from_secs(1))?]);
            }
        };
        let at_size = |size| Self::new(flags, sides, vec![size], Duration::from_millis(200));
        sweep.0.into_iter().map(at_size).collect()
    }

    fn new(
        flags: &Flags,
        sides: usize,
        parts: Vec<usize>,
        usual_duration: Duration,
    ) -> Result<Self> {
        let duration = flags.duration.map_or(usual_duration, |time| time.0);
        let test = flags.test.unwrap_or(Test::Tag);
        let mut spec = Self {
            test,
            parts,
            length: flags.iterations.map_or(Length::Time(duration), Length::Iterations),
            warmup: flags
                .warmup
                .map_or(Length::Time(Duration::from_millis(20)), Length::Iterations),
            slots: 1,
            threads: flags.threads.map_or(1, usize::from),
            thread_mode: flags.thread_mode.unwrap_or_default(),
            layouts: flags.layout.unwrap_or_default(),
            wildcard: flags.wildcard,
            unexpected: flags.unexpected,
            receive_mode: flags.receive_mode.unwrap_or_default(),
            wait_mode: flags.wait_mode.unwrap_or_default(),
            header_size: flags.header_size.map_or(0, |size| size.0),
            passive_target: flags.passive_target && test.is_one_sided(),
            verify: flags.verify,
            transport: flags.transport.clone(),
            device: flags.device.clone(),
        };
        spec.slots = match (spec.test, flags.outstanding) {
            (test, _) if test.is_batch() => flags.batch_size.unwrap_or(128),
            (test, _) if test.is_ping_pong() => 1,
            (_, Some(window @ 1..)) => window,
            (Test::UcpGet | Test::UcpFadd | Test::UcpSwap | Test::UcpCswap, _) => 1,
            _ => ((4 << 20) / spec.size().max(1)).clamp(1, 64),
        };
        if let Some(limit) = flags.buffer_size {
            spec.fit(1, 0, limit.0, "--buffer-size")?;
        }
        spec.check(sides)?;
        Ok(spec)
    }

    pub fn size(&self) -> usize {
        self.parts.iter().fold(0, |sum, &part| sum.saturating_add(part))
    }

    /// What [`Test::Tag`] runs first.
    pub fn latency_half(&self) -> Self {
        Self { test: Test::TagLat, slots: 1, ..self.clone() }
    }

    /// One for each slot.
    pub fn buffers<P: Payload>(&self) -> impl Iterator<Item = P> {
        (0..self.slots).map(|_| P::with_parts(&self.parts))
    }

    /// Refuses what cannot run, with `sides` of the two on this host.
    pub fn check(&self, sides: usize) -> Result<()> {
        let (test, size) = (self.test, self.size());
        ensure!(
            (1..=MAX_SLOTS).contains(&self.slots),
            "at most {MAX_SLOTS} blocks can be in flight"
        );
        ensure!(
            (1..=MAX_THREADS).contains(&self.threads),
            "there can be {MAX_THREADS} threads at most"
        );
        ensure!(
            !test.is_atomic() || size == 4 || size == 8,
            "{test} takes 4 or 8 bytes, not {size}"
        );
        let needs_bytes = matches!(test, Test::UcpPutLat | Test::StreamLat | Test::StreamBw);
        ensure!(size > 0 || !needs_bytes, "{test} needs a size of at least 1");
        let (header, most) = (self.header_size, ucp::raw::MAX_ACTIVE_HEADER);
        ensure!(header <= most, "a header has at most {most} bytes, not {header}");
        ensure!(
            test != Test::UcpPutLat || self.wait_mode == WaitMode::Poll,
            "{test} polls memory, so nothing would wake it; leave out -E sleep"
        );
        ensure!(
            test != Test::UcpPutLat || !self.passive_target,
            "in {test} both sides put, and so must call progress; leave out -o"
        );
        let free = memory::available().unwrap_or(isize::MAX as usize);
        self.fit(sides, SLOT_OVERHEAD + header, free, "the free memory")
    }

    /// Whether the blocks of so many sides, with `overhead` bytes beside each, fit `limit`.
    fn fit(&self, sides: usize, overhead: usize, limit: usize, what: &str) -> Result<()> {
        if self.test == Test::Tag {
            self.latency_half().fit(sides, overhead, limit, what)?;
        }
        // A ping-pong has a buffer each way.
        let copies = sides * if self.test.is_ping_pong() { 2 } else { 1 };
        let factors = [copies, self.threads, self.slots, self.size().saturating_add(overhead)];
        let needed = factors.iter().fold(1u128, |product, &n| product.saturating_mul(n as u128));
        let [copies, threads, blocks, size, limit] =
            [copies, self.threads, self.slots, self.size(), limit].map(|n| n as u128);
        let each = match overhead {
            0 => grouped(size),
            _ => format!("({} + {})", grouped(size), grouped(overhead)),
        };
        ensure!(
            needed <= limit,
            "{}{} threads x {} blocks x {each} bytes = {} bytes, which is {} more than {what} of {}",
            if copies > 1 { format!("{copies} buffers x ") } else { String::new() },
            grouped(threads),
            grouped(blocks),
            grouped(needed),
            grouped(needed - limit),
            grouped(limit),
        );
        Ok(())
    }
}

/// `1234567.89` as `1,234,567.89`.
pub fn grouped(number: impl fmt::Display) -> String {
    let mut text = number.to_string();
    let whole = text.find('.').unwrap_or(text.len());
    (1..whole).rev().skip(2).step_by(3).for_each(|at| text.insert(at, ','));
    text
}

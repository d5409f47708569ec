//! Reads, writes and atomics that need no help from the peer's worker.

use super::world::World;
use crate::{Access, AtomicOp};
use ucs::{Result, Span, SpanMut, bail, error, slab::Id};

pub type PackedKey = [u8; 9];

#[derive(Clone, Copy)]
pub enum Key {
    Exposure(Id),
    Region(Id),
}

impl Key {
    pub fn pack(self) -> PackedKey {
        let (Self::Exposure(id) | Self::Region(id)) = self;
        let mut packed = [u8::from(matches!(self, Self::Region(_))); 9];
        packed[1..].copy_from_slice(&id.0.to_le_bytes());
        packed
    }

    pub fn unpack(packed: &[u8]) -> Result<Self> {
        match PackedKey::try_from(packed) {
            Ok([0, id @ ..]) => Ok(Self::Exposure(Id(u64::from_le_bytes(id)))),
            Ok([1, id @ ..]) => Ok(Self::Region(Id(u64::from_le_bytes(id)))),
            _ => bail!(InvalidKey, "the key is not the simulation's"),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Work {
    Get(SpanMut<'static>),
    Put(Span<'static>),
    Atomic(AtomicOp),
}

pub struct Job {
    pub due: u64,
    pub token: u64,
    pub work: Work,
    pub key: Key,
    pub address: u64,
}

/// Where `len` bytes at `address` begin in `bytes`.
fn offset_in(bytes: Span<'_>, address: u64, len: usize) -> Result<usize> {
    let offset = address.wrapping_sub(bytes.as_ptr() as u64) as usize;
    match bytes.len().checked_sub(offset) {
        Some(room) if room >= len => Ok(offset),
        _ => bail!(InvalidKey, "the access is outside what the key covers"),
    }
}

impl World {
    /// Carries out a job whose connection leads to the end `far`.
    pub fn execute(&mut self, far: Id, job: &Job) -> Result<u64> {
        let void = || error!(InvalidKey, "the key is void");
        let (region, access) = match (job.key, job.work) {
            (Key::Exposure(id), Work::Get(target)) => {
                let exposed = self.ends.get(far).and_then(|end| end.exposed.get(id));
                let (source, _) = *exposed.ok_or_else(void)?;
                let source = source.skip(offset_in(source, job.address, target.len())?);
                if self.happens(self.weather.bad_read) {
                    source.take(target.len() / 2).copy_to(target);
                    if job.due.is_multiple_of(2) {
                        bail!(Cancelled, "a neighbour has broken the read's pledge");
                    }
                    bail!(Io, "the read has failed halfway");
                }
                source.copy_to(target);
                return Ok(0);
            }
            (Key::Exposure(_), _) => return Err(void()),
            (Key::Region(id), _) => *self.regions.get(id).ok_or_else(void)?,
        };
        let place = |len| offset_in(region.as_span(), job.address, len).map(|at| region.skip(at));
        match job.work {
            Work::Get(target) => drop(place(target.len())?.as_span().copy_to(target)),
            _ if access == Access::Read => return Err(void()),
            Work::Put(source) => drop(source.copy_to(place(source.len())?)),
            Work::Atomic(op) => {
                let word = place(8)?;
                let old = word.as_span().array().map_or(0, u64::from_ne_bytes);
                let new = match op {
                    AtomicOp::Add(operand) => old.wrapping_add(operand),
                    AtomicOp::CompareSwap { expected, new } if expected == old => new,
                    _ => old,
                };
                Span::from(&new.to_ne_bytes()[..]).copy_to(word);
                return Ok(old);
            }
        }
        Ok(0)
    }
}

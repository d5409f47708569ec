//! Serving the puts, gets and atomics that come by message.

use super::errands::Task;
use super::hub::Hub;
use super::link::{Inflow, Link};
use super::wire::{self, Atomic, Extent};
use crate::memory::atomic;
use ucs::{Result, Span};
use uct::Access::ReadWrite;

impl Link {
    pub fn on_put(&mut self, hub: &mut Hub, region: u64, body: Span<'_>) -> Result<()> {
        let (Extent { id, address, len }, bytes) = wire::split(body)?;
        let (id, address, left) = (id.get(), address.get(), len.get() as usize);
        self.begin_inflow(|| Ok(Inflow::Put { region, address, left, id, refusal: None }))?;
        self.continue_put(hub, bytes.len(), bytes)
    }

    /// Checks all that is left of the put each time, so that a bad one changes no byte.
    pub fn continue_put(&mut self, hub: &mut Hub, len: usize, bytes: Span<'_>) -> Result<()> {
        let Inflow::Put { region, address, left, id, refusal } = &mut self.inflow else {
            return Ok(());
        };
        if refusal.is_none() {
            *refusal = hub
                .regions
                .resolve(*region, *address, *left, ReadWrite)
                .map(|to| bytes.store_to(to))
                .err();
        }
        *left = left.checked_sub(len).ok_or_else(wire::malformed)?;
        *address = address.wrapping_add(len as u64);
        if *left == 0 {
            let (id, refusal) = (*id, refusal.take());
            self.inflow = Inflow::None;
            match refusal {
                None if id == 0 => {}
                None => self.see_to(hub, id, Task::ACKNOWLEDGE),
                Some(refusal) => self.refuse(hub, id, &refusal),
            }
        }
        Ok(())
    }

    pub fn on_get(&mut self, hub: &mut Hub, region: u64, body: Span<'_>) -> Result<()> {
        let (Extent { id, address, len }, _) = wire::split(body)?;
        let (address, len) = (address.get(), len.get() as usize);
        self.see_to(hub, id.get(), Task::SendBytes { region, address, len });
        Ok(())
    }

    pub fn on_atomic(&mut self, hub: &mut Hub, region: u64, body: Span<'_>) -> Result<()> {
        let (request, _) = wire::split::<Atomic>(body)?;
        let op = request.op()?;
        let word =
            hub.regions.resolve(region, request.address.get(), request.width.into(), ReadWrite);
        match word.and_then(|word| atomic::apply(word, op)) {
            Ok(_) if request.id == 0 => {}
            Ok(old) => self.see_to(hub, request.id.get(), Task::Reply(old)),
            Err(refusal) => self.refuse(hub, request.id.get(), &refusal),
        }
        Ok(())
    }
}

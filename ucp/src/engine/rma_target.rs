//! Serving the puts, gets and atomics that come by message.

use super::buffer::{Buffer, claim};
use super::errands::Task;
use super::hub::{Hub, Waiter};
use super::link::{Inflow, Link, Reply, Source};
use super::wire::{self, Atomic, Extent, kind};
use crate::memory::atomic;
use std::ops::Range;
use std::sync::atomic::{Ordering::Release, fence};
use ucs::{Result, Span};
use uct::Access::{Read, ReadWrite};

impl Link {
    pub fn on_put(&mut self, hub: &mut Hub, region: u64, body: Span<'_>) -> Result<()> {
        // The origin sends nothing for a fence between two puts, and another core may be looking.
        fence(Release);
        let (Extent { id, address, len }, bytes) = wire::split(body)?;
        let (id, address, left) = (id.get(), address.get(), len.get() as usize);
        self.preserve_gets(hub, address..address.saturating_add(len.get()))?;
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
        let address = request.address.get();
        self.preserve_gets(hub, address..address.saturating_add(request.width.into()))?;
        let word = hub.regions.resolve(region, address, request.width.into(), ReadWrite);
        match word.and_then(|word| atomic::apply(word, op)) {
            Ok(_) if request.id == 0 => {}
            Ok(old) => self.see_to(hub, request.id.get(), Task::Reply(old)),
            Err(refusal) => self.refuse(hub, request.id.get(), &refusal),
        }
        Ok(())
    }

    /// Keeps a write from changing what earlier gets are yet to read. Open MPI 4 makes a
    /// get-and-replace of the two, with no fence between.
    #[inline(always)]
    fn preserve_gets(&mut self, hub: &mut Hub, written: Range<u64>) -> Result<()> {
        if hub.errand.is_some() {
            self.queue_get_errand(hub);
        }
        if self.may_push_regions { self.copy_gets(hub, written) } else { Ok(()) }
    }

    /// Short ones become replies wherever they are, and so stay ahead of the write's own reply.
    #[inline(never)]
    fn copy_gets(&mut self, hub: &mut Hub, written: Range<u64>) -> Result<()> {
        let mut result = Ok(());
        self.may_push_regions = false;
        self.pushes.retain_mut(|push| {
            let Source::Region { region, address } = push.source else { return true };
            let is_short = push.len <= uct::MIN_MESSAGE && push.sent == 0;
            let unsent =
                address.saturating_add(push.sent as u64)..address.saturating_add(push.len as u64);
            let is_hit = written.start < unsent.end && unsent.start < written.end;
            let resolve =
                || hub.regions.resolve(region, unsent.start, push.len - push.sent, Read).ok();
            match (is_short || is_hit)
                .then(resolve)
                .flatten()
                .map(|bytes| snapshot(bytes.as_span()))
            {
                Some(Ok(text)) if is_short => {
                    self.replies.push_back(Reply { text, ..Reply::new(kind::DATA, push.id, &[]) });
                    return false;
                }
                Some(Ok(copy)) => {
                    (push.sent, push.len) = (0, copy.len());
                    push.source = Source::Message(Buffer::owned(copy), Waiter::Nobody);
                }
                Some(Err(why)) => (result, self.may_push_regions) = (Err(why), true),
                None => self.may_push_regions = true,
            }
            true
        });
        result
    }
}

fn snapshot(bytes: Span<'_>) -> Result<Vec<u8>> {
    let mut copy = claim("a get that a write would overtake", bytes.len())?;
    bytes.append_to(&mut copy);
    Ok(copy)
}

//! Put, get and atomics at their origin, over the four paths that they can take: a direct mapping,
//! the device, cross-memory attach, and messages that the target's worker serves.

use super::buffer::Buffer;
use super::hub::{Hub, Outcome, Waiter};
use super::lane::{Lane, Stalled, Step};
use super::link::{Awaited, Link};
use super::ordering::Path;
use super::passed_flushes::Culprit;
use super::rendezvous::{Origin, Transfer};
use super::wire::{Atomic, Extent, kind};
use crate::memory::{RemoteKey, atomic};
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::fence;
use ucs::{Error, ErrorKind, Result, Span, SpanMut, error, slab::Id, streaming::copy_settled};
use uct::Access::ReadWrite;
use uct::{AtomicOp, Conn, Message, Remote, Transport};
use zerocopy::IntoBytes;

/// What an access does.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// Writes the buffer.
    Put {
        /// Whether it completes only once the target has taken or refused it. Otherwise the next
        /// flush reports a refusal.
        confirmed: bool,
    },
    /// Fills the buffer.
    Get,
    /// Changes a word. A buffer that is not empty takes the old value.
    Atomic {
        /// The change.
        op: AtomicOp,
        /// Four or eight bytes.
        width: usize,
        /// Whether it completes only once the old value is known.
        fetch: bool,
    },
}

pub struct Access {
    pub action: Action,
    pub key: RemoteKey,
    pub address: u64,
    pub buffer: Buffer,
    pub waiter: Waiter,
    /// For a put by messages that has begun: its id, and how much has gone.
    pub flowing: Option<(u64, usize)>,
}

/// The outcome of an atomic, whose old value also goes to `target`.
fn fetched(target: SpanMut<'_>, result: Result<u64>) -> Outcome {
    match result {
        Ok(old) => {
            atomic::store_result(target, old);
            Outcome { word: old, ..Outcome::default() }
        }
        Err(error) => error.into(),
    }
}

/// Does an access through `mapped`, our own mapping of the bytes that it covers.
#[inline(always)]
pub fn access_directly(action: Action, mapped: SpanMut<'_>, buffer: &Buffer) -> Outcome {
    match (action, buffer.borrowed()) {
        (Action::Put { .. }, Some(bytes)) => copy_settled(bytes.as_span(), mapped),
        (Action::Put { .. }, None) => buffer.read(mapped),
        (Action::Get, Some(bytes)) => copy_settled(mapped.as_span(), bytes),
        (Action::Get, None) => buffer.write(0, mapped.as_span()),
        (Action::Atomic { op, .. }, bytes) => {
            return fetched(bytes.unwrap_or(SpanMut::EMPTY), atomic::apply(mapped, op));
        }
    }
    if matches!(action, Action::Get) {
        // It is complete, so nothing that follows may pass it.
        fence(Acquire);
    }
    Outcome { len: mapped.len(), ..Outcome::default() }
}

impl Action {
    /// How many remote bytes it touches, and what it needs of them.
    #[inline(always)]
    pub(crate) fn extent(self, buffer: &Buffer) -> (usize, uct::Access) {
        match self {
            Self::Put { .. } => (buffer.len(), ReadWrite),
            Self::Get => (buffer.len(), uct::Access::Read),
            Self::Atomic { width, .. } => (width, ReadWrite),
        }
    }

    /// Whether it is through once it has been sent.
    #[inline(always)]
    pub(crate) fn wants_no_answer(self) -> bool {
        matches!(self, Self::Put { confirmed: false } | Self::Atomic { fetch: false, .. })
    }

    #[inline(always)]
    pub(crate) fn fetches(self) -> bool {
        matches!(self, Self::Atomic { fetch: true, .. })
    }

    #[inline(always)]
    pub(super) fn old_value(self, bytes: SpanMut<'static>) -> Option<SpanMut<'static>> {
        matches!(self, Self::Atomic { .. }).then_some(bytes)
    }

    /// Has the device do it.
    ///
    /// # Safety
    /// As for [`Transport::get`].
    #[inline(always)]
    pub(super) unsafe fn start(
        self,
        transport: &mut dyn Transport,
        conn: Conn,
        bytes: SpanMut<'static>,
        at: Remote<'_>,
        token: u64,
    ) -> Result<()> {
        match self {
            // SAFETY: the caller's promise.
            Self::Put { .. } => unsafe { transport.put(conn, bytes.as_span(), at, token) },
            // SAFETY: the caller's promise.
            Self::Get => unsafe { transport.get(conn, bytes, at, token) },
            Self::Atomic { op, width: 8, .. } => transport.atomic(conn, op, at, token),
            Self::Atomic { .. } => Err(beyond_the_device()),
        }
    }
}

#[cold]
fn beyond_the_device() -> Error {
    error!(
        Unsupported,
        "with FERRULE_NIC_ATOMICS, a region takes only 64-bit add and compare-swap, over rc or dc"
    )
}

impl Link {
    fn await_confirmation(&mut self, lane: &mut Lane<'_>, write: u64) -> Step {
        if write <= self.ordering.confirmed {
            return Ok(());
        } else if write > self.ordering.asked {
            let id = self.expect_reply(Waiter::Nobody, 0, SpanMut::EMPTY);
            self.emit_for(lane, id, &Message::new(kind::FLUSH, id, &[], Span::EMPTY))?;
            self.ordering.asked = self.ordering.writes;
        }
        Err(Stalled::ForNews)
    }

    /// Asks about the writes that no flush has. Returns whether there were any.
    pub fn ask_about_writes(&mut self, hub: &mut Hub) -> bool {
        let is_needed = self.ordering.writes > self.ordering.asked.max(self.ordering.confirmed);
        if is_needed {
            let id = self.expect_confirmation(Waiter::Nobody, SpanMut::EMPTY);
            self.reply(hub, kind::FLUSH, id, &[]);
        }
        is_needed
    }

    /// Waits until everything before is complete at both ends.
    pub fn settle(&mut self, lane: &mut Lane<'_>) -> Step {
        self.ordering.ask_about_puts(lane.transport, lane.conn);
        // Answers go on being posted, and a busy peer would never let them all have left.
        let posted = *self.flushed_up_to.get_or_insert(self.posted.0);
        self.await_confirmation(lane, self.ordering.writes)?;
        if self.ordering.reads + self.ordering.device_accesses > 0 || self.posted.1 < posted {
            return Err(Stalled::ForNews);
        }
        Ok(())
    }

    #[inline(always)]
    fn expect_reply(
        &mut self,
        waiter: Waiter,
        own_writes: u64,
        old_value: SpanMut<'static>,
    ) -> u64 {
        let writes = self.ordering.writes + own_writes;
        self.awaited.insert_with(|| Awaited::Reply { waiter, writes, old_value, send: None }).0
    }

    /// Expects a reply that confirms every write so far, and returns its id. Its request must be
    /// sure to go.
    #[inline(always)]
    pub fn expect_confirmation(&mut self, waiter: Waiter, old_value: SpanMut<'static>) -> u64 {
        self.ordering.asked = self.ordering.writes;
        self.expect_reply(waiter, 0, old_value)
    }

    /// Sends a request, and forgets its `id` if that has to be tried again.
    fn emit_for(&mut self, lane: &mut Lane<'_>, id: u64, message: &Message<'_>) -> Step {
        self.emit(lane, message).inspect_err(|_| drop(self.awaited.remove(Id(id))))
    }

    pub fn advance_access(
        &mut self,
        hub: &mut Hub,
        lane: &mut Lane<'_>,
        access: &mut Access,
    ) -> Step {
        let (action, (len, _)) = (access.action, access.action.extent(&access.buffer));
        // A mapping outlives its owner, and a device may know the key for another region.
        if access.key.owner() != self.peer_context {
            let foreign =
                error!(InvalidKey, "the key is another process's, or from before a restart");
            self.fail_access(hub, access.waiter, foreign);
            return Ok(());
        }
        let is_atomic = matches!(action, Action::Atomic { .. });
        let (bytes, place) = (access.buffer.contiguous(), (access.address, len));
        let by_device = match is_atomic {
            true => access.key.has_device_atomics(),
            false => access.key.device_key(lane.carrier.kind.id).and(bytes).is_some(),
        };
        let attached =
            bytes.filter(|_| access.flowing.is_none() && self.should_attach(action, place));
        let mapped = access.key.mapped(access.address, len, is_atomic).transpose();
        let path = match mapped {
            Ok(None) if by_device => Path::Device,
            Ok(None) if attached.is_some() => Path::Attachment,
            Ok(None) => Path::Message,
            _ => Path::Mapping,
        };
        if path != Path::Message {
            let write = self.ordering.precondition(action, path, place);
            self.await_confirmation(lane, write)?;
        }
        if !(self.ordering.is_turn_of(action, path)
            && self.ordering.has_room_for(action, path, place))
        {
            self.ordering.ask_about_puts(lane.transport, lane.conn);
            return Err(Stalled::ForNews);
        }
        match mapped {
            Ok(Some(mapped)) => {
                hub.complete(access.waiter, access_directly(action, mapped, &access.buffer));
                // A fence or a flush behind it had its barrier when it was queued.
                fence(AcqRel);
            }
            Err(stale) => self.fail_access(hub, access.waiter, stale),
            Ok(None) if by_device => self.access_by_device(hub, lane, access),
            Ok(None) => match attached {
                Some(bytes) => self.access_attached(hub, lane, access, bytes)?,
                None => self.access_by_message(hub, lane, access)?,
            },
        }
        Ok(())
    }

    fn access_attached(
        &mut self,
        hub: &mut Hub,
        lane: &mut Lane<'_>,
        access: &mut Access,
        bytes: SpanMut<'_>,
    ) -> Step {
        lane.go_on()?;
        let (place, len) = ((access.address, access.key.witness()), bytes.len());
        let is_done = self.attach((lane.transport, lane.conn), len, |peer| match access.action {
            Action::Get => peer.read(bytes, place),
            // SAFETY: an access is checked against its key when it starts.
            _ => unsafe { peer.write(bytes.as_span(), place) },
        });
        if !is_done {
            return self.access_by_message(hub, lane, access);
        }
        lane.done.1 += len;
        hub.complete(access.waiter, Outcome { len, ..Outcome::default() });
        Ok(())
    }

    /// Ends one that cannot start. If nobody hears of it, the next flush fails.
    #[cold]
    pub fn fail_access(&mut self, hub: &mut Hub, waiter: Waiter, error: Error) {
        if !hub.is_heard(waiter) {
            self.ordering.fail_next_flush(&error);
        }
        hub.complete(waiter, error.into());
    }

    fn access_by_device(&mut self, hub: &mut Hub, lane: &mut Lane<'_>, access: &mut Access) {
        let buffer = std::mem::replace(&mut access.buffer, Buffer::EMPTY);
        let bytes = buffer.contiguous().unwrap_or(SpanMut::EMPTY);
        let id = self.await_device(access.waiter, buffer, access.action.old_value(bytes));
        let key = access.key.device_key(lane.carrier.kind.id);
        let started = key.ok_or_else(beyond_the_device).and_then(|key| {
            let at = Remote { address: access.address, base: access.key.address(), key };
            // SAFETY: the access ends only on `completed`, or once the connection has closed.
            unsafe { access.action.start(lane.transport, lane.conn, bytes, at, id.0) }
        });
        if let Err(error) = started {
            self.refuse_device_access(hub, id, error);
        }
    }

    #[cold]
    #[inline(never)]
    pub fn refuse_device_access(&mut self, hub: &mut Hub, id: Id, error: Error) {
        let Some((waiter, ..)) = self.take_device_access(id) else { return };
        // A flush could get in before the transport tells of the connection's end.
        if error.kind() == ErrorKind::Disconnected {
            self.ordering.fail_next_flush(&error);
        }
        self.fail_access(hub, waiter, error);
        self.note_access_ended(hub, false);
    }

    #[inline(always)]
    pub fn await_device(
        &mut self,
        waiter: Waiter,
        buffer: Buffer,
        old_value: Option<SpanMut<'static>>,
    ) -> Id {
        self.ordering.device_accesses += 1;
        if let (Some(bytes), None) = (buffer.borrowed(), old_value) {
            return self.awaited.insert_with(|| Awaited::Device { waiter, len: bytes.len() });
        }
        self.ordering.device_atomics += usize::from(old_value.is_some());
        self.awaited.insert_with(|| Awaited::DeviceKeeping { waiter, buffer, old_value })
    }

    /// The transport has finished a put, a get or an atomic.
    #[inline(always)]
    pub fn on_completed(&mut self, hub: &mut Hub, id: Id, result: Result<u64>, in_place: bool) {
        let (Some(&Awaited::Device { waiter, len }), Ok(_)) = (self.awaited.get(id), &result)
        else {
            return self.on_completed_otherwise(hub, id, result, in_place);
        };
        self.awaited.forget(id);
        self.ordering.device_accesses -= 1;
        hub.succeed(waiter, (0, len), in_place);
        self.note_access_ended(hub, in_place);
    }

    #[inline(never)]
    fn on_completed_otherwise(
        &mut self,
        hub: &mut Hub,
        id: Id,
        result: Result<u64>,
        in_place: bool,
    ) {
        let Some((waiter, len, old_value)) = self.take_device_access(id) else {
            return self.end_read(hub, id, result, in_place);
        };
        match result {
            Ok(old) => {
                old_value.into_iter().for_each(|target| atomic::store_result(target, old));
                hub.succeed(waiter, (old, len), in_place);
            }
            Err(error) => {
                // Whoever hears of this, a flush must not get in before the connection's end.
                self.fail_flush_after(Culprit::Awaited(id), &error);
                self.ordering.fail_next_flush(&error);
                self.closing.has_lost_access = true;
                hub.complete(waiter, error.into());
            }
        }
        self.note_access_ended(hub, in_place);
    }

    /// Its waiter, its length, and where its old value goes.
    #[inline(always)]
    fn take_device_access(&mut self, id: Id) -> Option<(Waiter, usize, Option<SpanMut<'static>>)> {
        let is_access =
            |it: &_| matches!(it, Awaited::Device { .. } | Awaited::DeviceKeeping { .. });
        let (waiter, len, old_value) = match self.awaited.remove_if(id, is_access)? {
            Awaited::Device { waiter, len } => (waiter, len, None),
            Awaited::DeviceKeeping { waiter, buffer, old_value } => {
                (waiter, buffer.len(), old_value)
            }
            _ => return None,
        };
        self.ordering.device_accesses -= 1;
        self.ordering.device_atomics -= usize::from(old_value.is_some());
        Some((waiter, len, old_value))
    }

    fn access_by_message(
        &mut self,
        hub: &mut Hub,
        lane: &mut Lane<'_>,
        access: &mut Access,
    ) -> Step {
        let (region, address, len) = (access.key.region(), access.address, access.buffer.len());
        let extent = |id| Extent::new(id, address, len);
        let awaits_reply = match access.action {
            Action::Get => {
                let transfer = Transfer::new(hub, Buffer::EMPTY, access.waiter, 0, 0, Origin::Get);
                let id = self.awaited.insert(Awaited::Transfer(transfer));
                self.emit_for(
                    lane,
                    id.0,
                    &Message::new(kind::GET, region, extent(id.0).as_bytes(), Span::EMPTY),
                )?;
                if let Some(Awaited::Transfer(transfer)) = self.awaited.get_mut(id) {
                    let buffer = std::mem::replace(&mut access.buffer, Buffer::EMPTY);
                    *transfer = Transfer::new(hub, buffer, access.waiter, 0, len, Origin::Get);
                }
                self.ordering.count_read((address, len));
                self.rely_on_target(hub, len);
                true
            }
            Action::Atomic { op, width, fetch } => {
                let id = if fetch {
                    self.expect_reply(access.waiter, 1, access.buffer.run(0))
                } else {
                    0
                };
                let request = Atomic::new(id, address, op, width);
                self.emit_for(
                    lane,
                    id,
                    &Message::new(kind::ATOMIC, region, request.as_bytes(), Span::EMPTY),
                )?;
                self.ordering.count_write(access.action, address);
                fetch
            }
            Action::Put { confirmed } => {
                if access.flowing.is_none() {
                    // The waiter is attached below, so that a failure meanwhile ends it once.
                    let id = if confirmed {
                        self.expect_reply(Waiter::Nobody, 1, SpanMut::EMPTY)
                    } else {
                        0
                    };
                    let header = extent(id);
                    let fits = len + size_of::<Extent>() <= lane.carrier.capabilities.max_message;
                    let first = Message::new(kind::PUT, region, header.as_bytes(), Span::EMPTY);
                    let first = Message { is_preamble: !fits, ..first };
                    let sent = if fits { len } else { 0 };
                    let step = self.emit_gathered(lane, first, &[], &access.buffer, 0..sent);
                    step.inspect_err(|_| drop(self.awaited.remove(Id(id))))?;
                    self.ordering.count_write(access.action, address);
                    if confirmed {
                        self.ordering.asked = self.ordering.writes;
                    }
                    self.rely_on_target(hub, len);
                    access.flowing = Some((id, sent));
                }
                if let Some((id, sent)) = &mut access.flowing {
                    self.emit_data(lane, 0, &access.buffer, sent, len)?;
                    match self.awaited.get_mut(Id(*id)) {
                        Some(Awaited::Reply { waiter, .. }) => *waiter = access.waiter,
                        _ => self.complete_when_sent(hub, access.waiter),
                    }
                }
                true
            }
        };
        if !awaits_reply {
            self.complete_when_sent(hub, access.waiter);
        }
        Ok(())
    }
}

//! The commonest operations, with nothing in their way.
//!
//! Each call does all of its job, or does nothing and says so. None can fail, so a front end
//! tries one inline, and keeps the general call with its errors and requests out of line.

use super::{Action, Buffer, Class, Id, Request, Started, Worker};
use crate::RemoteKey;
use crate::engine::{Envelope, kind};
use std::ptr::NonNull;
use ucs::{Result, Span, SpanMut};
use uct::Access;

impl Worker {
    #[inline(always)]
    fn send_kind_now(&self, endpoint: Id, kind: u8, word: u64, bytes: Span<'_>) -> bool {
        let Some(mut core) = self.enter_now() else { return false };
        core.engine.send_now(endpoint, kind, word, bytes)
    }

    /// Sends a short tagged message.
    #[inline(always)]
    pub fn send_now(&self, endpoint: Id, tag: u64, bytes: Span<'_>) -> bool {
        self.send_kind_now(endpoint, kind::TAG, tag, bytes)
    }

    /// Sends a short active message that has no header.
    #[inline(always)]
    pub fn send_active_now(&self, endpoint: Id, id: u16, flags: u16, bytes: Span<'_>) -> bool {
        let word = Envelope { id, flags, header_len: 0 }.word();
        self.send_kind_now(endpoint, kind::ACTIVE, word, bytes)
    }

    /// Posts a receive while no message waits. The request is pending, has been through `prepare`,
    /// and is in the `storage` of the caller's or else from the pool.
    ///
    /// # Safety
    /// The bytes must stay valid until it is complete, and the storage as for
    /// [`external_request`](Self::external_request). `prepare` must not call the worker, and
    /// may set no `settle` hook.
    #[inline(always)]
    pub unsafe fn post_now(
        &self,
        filter: (u64, u64),
        bytes: SpanMut<'_>,
        storage: Option<NonNull<u8>>,
        prepare: impl FnOnce(Request),
    ) -> Option<Request> {
        // SAFETY: the caller's promise. The pool's requests are clean.
        unsafe {
            self.enter_now()?.engine.post_now(filter, bytes.detach(), || {
                let request = match storage {
                    Some(handle) => self.external_request(handle),
                    None => Request::begin(self.requests.take_now()?, self, true),
                };
                prepare(request);
                Some(request)
            })
        }
    }

    /// Receives a message that has arrived whole and fits, and returns its tag and its length.
    #[inline(always)]
    pub fn take_now(&self, (tag, mask): (u64, u64), bytes: SpanMut<'_>) -> Option<(u64, usize)> {
        let mut core = self.enter_now()?;
        let taken = core.engine.state.hub.take_now(tag, mask, bytes);
        core.catch_up();
        taken
    }

    /// Puts through our own mapping of the peer's region.
    #[inline(always)]
    pub fn put_now(&self, endpoint: Id, at: (&RemoteKey, u64), from: Span<'_>) -> bool {
        let Some(to) = self.mapped_now(endpoint, at, from.len(), Access::ReadWrite) else {
            return false;
        };
        from.copy_to(to);
        true
    }

    /// Gets through our own mapping of the peer's region.
    #[inline(always)]
    pub fn get_now(&self, endpoint: Id, at: (&RemoteKey, u64), to: SpanMut<'_>) -> bool {
        let Some(from) = self.mapped_now(endpoint, at, to.len(), Access::Read) else {
            return false;
        };
        from.as_span().copy_to(to);
        true
    }

    #[inline(always)]
    fn mapped_now<'a>(
        &self,
        endpoint: Id,
        (key, address): (&'a RemoteKey, u64),
        len: usize,
        needed: Access,
    ) -> Option<SpanMut<'a>> {
        let mapped = key.accessible(address, len, needed)?;
        self.enter_now()?.engine.may_access_directly(endpoint, Action::Get, key).then_some(mapped)
    }
}

/// For the Rust API: the short way or else the general one, with a request from the pool.
impl Worker {
    #[inline(always)]
    pub(crate) fn send_pooled(
        &self,
        to: Id,
        class: Class,
        tag: u64,
        from: Buffer,
    ) -> Result<Started> {
        if let (Class::Tag, Some(bytes)) = (class, from.borrowed())
            && self.send_now(to, tag, bytes.as_span())
        {
            return Ok(Started::Done(0));
        }
        out_of_line(move || self.send(to, class, tag, from, || self.request()))
    }

    #[inline(always)]
    pub(crate) fn receive_pooled(&self, tag: u64, mask: u64, into: Buffer) -> Result<Started> {
        if let Some(bytes) = into.borrowed()
            // SAFETY: a buffer is valid until its operation ends.
            && let Some(request) = unsafe { self.post_now((tag, mask), bytes, None, drop) }
        {
            return Ok(Started::Pending(request));
        }
        out_of_line(move || Ok(self.receive(tag, mask, into, self.request()?)))
    }

    #[inline(always)]
    pub(crate) fn access_pooled(
        &self,
        endpoint: Id,
        action: Action,
        at: (&RemoteKey, u64),
        buffer: Buffer,
    ) -> Result<Started> {
        let is_done = match (action, buffer.borrowed()) {
            (Action::Put { .. }, Some(bytes)) => self.put_now(endpoint, at, bytes.as_span()),
            (Action::Get, Some(bytes)) => self.get_now(endpoint, at, bytes),
            _ => false,
        };
        if is_done {
            return Ok(Started::Done(0));
        }
        out_of_line(move || self.access(endpoint, action, at, buffer, || self.request()))
    }
}

#[inline(never)]
fn out_of_line<T>(call: impl FnOnce() -> T) -> T {
    call()
}

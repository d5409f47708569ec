//! The commonest operations, with nothing in their way.
//!
//! Each call does its job, or does nothing and says so. None can fail, so a front end tries one
//! inline, and keeps the general call with its errors and requests out of line. Only
//! [`Short::Posted`] leaves anything to do.

use super::{Action, Buffer, Claimed, Class, Delivery, Id, Label, Request, Short, Started, Worker};
use crate::RemoteKey;
use crate::engine::Waiter;
use crate::memory::atomic;
use std::ptr::NonNull;
use std::sync::atomic::{Ordering::Acquire, fence};
use ucs::{Result, Span, SpanMut, out_of_line, seldom, streaming::copy_settled};
use uct::{Access, AtomicOp, LineSent};

impl Worker {
    /// Sends a message that fits one cache line. Its caller need save no registers.
    #[inline(always)]
    pub fn send_line(&self, endpoint: Id, label: Label, bytes: Span<'_>) -> bool {
        if bytes.len() > LineSent::LONGEST {
            return false;
        }
        let Some(mut core) = self.glance() else { return false };
        let (sent, endpoint) = core.engine.send_line(endpoint, label, bytes);
        drop(core);
        if sent == LineSent::Unnoticed {
            self.rouse_peer(endpoint);
        }
        sent != LineSent::No
    }

    /// It is `extern` so as not to unwind, which would cost its callers a frame.
    #[cold]
    #[inline(never)]
    extern "C" fn rouse_peer(&self, endpoint: Id) {
        if let Ok(mut core) = self.enter() {
            core.engine.rouse(endpoint);
        }
    }

    /// Sends an eager message, or adds it to a burst.
    #[inline(always)]
    pub fn send_now(&self, endpoint: Id, label: Label, bytes: Span<'_>) -> Short {
        let Some(mut core) = self.enter_now() else { return Short::Declined };
        core.engine.send_now(endpoint, label, bytes)
    }

    /// Sends an eager tagged message, which does not wait for company even amid a burst.
    pub fn send_unbatched(&self, endpoint: Id, tag: u64, bytes: Span<'_>) -> bool {
        self.enter().is_ok_and(|mut core| {
            core.is_primed = false;
            core.engine.send_unbatched(endpoint, tag, bytes)
        })
    }

    /// Posts a receive while no message waits, and returns its handle. The request is pending, has
    /// been through `prepare`, and is in the caller's `storage` or else from the pool. A shared worker
    /// declines unless it `MAY_BE_SHARED`, which takes more registers.
    ///
    /// # Safety
    /// The bytes must stay valid until it is complete, and the storage as for
    /// [`external_request`](Self::external_request). `prepare` must not call the worker. It may set no
    /// `notify` hook but the [front end's](super::FrontEnd::NOTIFY_POSTED), and a `settle` hook only with that.
    #[inline(always)]
    pub unsafe fn post_now<const MAY_BE_SHARED: bool>(
        &self,
        filter: (u64, u64),
        bytes: SpanMut<'_>,
        storage: Option<NonNull<u8>>,
        prepare: impl FnOnce(Request),
    ) -> Option<NonNull<u8>> {
        let mut core = if MAY_BE_SHARED { self.glance() } else { self.glance_unshared() }?;
        let vacancy = core.engine.vacancy()?;
        // SAFETY: the caller's promise.
        unsafe {
            let (handle, request) = self.request_now(storage, MAY_BE_SHARED && self.is_shared())?;
            prepare(request);
            vacancy.fill(filter, bytes.detach(), request);
            Some(handle)
        }
    }

    /// A pending request and its handle, unless the pool would have to grow.
    ///
    /// # Safety
    /// `storage` must be as for [`post_now`](Self::post_now), and `is_shared` true to the worker.
    #[inline(always)]
    unsafe fn request_now(
        &self,
        storage: Option<NonNull<u8>>,
        is_shared: bool,
    ) -> Option<(NonNull<u8>, Request)> {
        // SAFETY: the caller's promise. The pool's requests are clean.
        unsafe {
            let handle = match storage {
                Some(handle) => handle,
                None if is_shared => self.requests.take_as_claimant()?,
                None => self.requests.take_alone()?,
            };
            Some((handle, Request::begin(handle, self, storage.is_none(), is_shared)))
        }
    }

    /// Receives a message that has arrived whole and fits, and returns its tag and its length.
    /// It declines if it might have to end [`after_earlier_events`](Self::after_earlier_events).
    #[inline(always)]
    pub fn take_now(&self, (tag, mask): (u64, u64), bytes: SpanMut<'_>) -> Option<(u64, usize)> {
        let mut core = self.enter_now().filter(|core| self.has_delivered_all(core))?;
        let taken = core.engine.state.hub.take_now(tag, mask, bytes);
        if core.engine.state.hub.budget.can_release() {
            core.catch_up();
        }
        taken
    }

    /// [`probe`](Self::probe), if no message waits or the oldest matches.
    #[inline(always)]
    pub fn probe_now(&self, tag: u64, mask: u64) -> Option<Option<(u64, usize)>> {
        self.glance()?.engine.probe_oldest(tag, mask)
    }

    /// Receives a claimed message by a copy, and returns its tag, its length and a pending request
    /// as for [`post_now`](Self::post_now). It gives the message back if there is more to do, or if
    /// it might have to end [`after_earlier_events`](Self::after_earlier_events).
    ///
    /// # Safety
    /// The storage must be as for [`external_request`](Self::external_request).
    #[inline(always)]
    pub unsafe fn take_claimed_now(
        &self,
        message: Box<Claimed>,
        bytes: SpanMut<'_>,
        storage: Option<NonNull<u8>>,
    ) -> Result<(Request, (u64, usize)), Box<Claimed>> {
        if message.only_needs_copy(bytes.len())
            && let Some(mut core) = self.enter_now().filter(|core| self.has_delivered_all(core))
            // SAFETY: the caller's promise.
            && let Some((_, request)) = unsafe { self.request_now(storage, self.is_shared()) }
        {
            return Ok((request, core.engine.copy_claimed(message, bytes)));
        }
        Err(message)
    }

    /// Puts or gets through our own mapping of the peer's region. It `IS_DETACHED` if its caller
    /// would otherwise go on to [`access_detached`](Self::access_detached).
    #[inline(always)]
    pub fn copy_now<const IS_DETACHED: bool>(
        &self,
        endpoint: Id,
        action: Action,
        (key, address): (&RemoteKey, u64),
        bytes: SpanMut<'_>,
    ) -> bool {
        let is_get = matches!(action, Action::Get);
        let needed = if is_get { Access::Read } else { Access::ReadWrite };
        let Some(mapped) = key.accessible(address, bytes.len(), needed) else { return false };
        let Some(mut core) = self.glance() else { return false };
        if !core.engine.may_access_directly(endpoint, Action::Get, (key, address), bytes.len()) {
            return false;
        } else if IS_DETACHED {
            core.alternation.note_access();
        }
        drop(core);
        let (from, to) = if is_get { (mapped, bytes) } else { (bytes, mapped) };
        copy_settled(from.as_span(), to);
        if is_get {
            // It is complete, so nothing that follows may pass it.
            fence(Acquire);
        }
        true
    }

    /// Puts by the device, from a copy. `None` if no device is to put them now.
    #[inline(always)]
    pub fn put_by_device(
        &self,
        endpoint: Id,
        at: (&RemoteKey, u64),
        from: Span<'_>,
    ) -> Option<Short> {
        if !at.0.admits_unmapped(at.1, from.len(), Access::ReadWrite) {
            return None;
        }
        self.enter_now()?.engine.put_by_device(endpoint, at, from)
    }

    /// Starts a put or a get that no mapping serves, and returns its handle. The request is as for
    /// [`post_now`](Self::post_now), but may have any hooks. `BY_DEVICE` is a guess that makes it
    /// shorter, and a wrong one makes it decline.
    ///
    /// # Safety
    /// The bytes must stay valid until it is complete, and the storage as for
    /// [`external_request`](Self::external_request). `prepare` must not call the worker.
    #[inline(always)]
    pub unsafe fn start_access_now<const BY_DEVICE: bool>(
        &self,
        endpoint: Id,
        action: Action,
        at: (&RemoteKey, u64),
        bytes: SpanMut<'static>,
        storage: Option<NonNull<u8>>,
        prepare: impl FnOnce(Request),
    ) -> Option<NonNull<u8>> {
        let (len, needed) = action.extent(&bytes.into());
        if !at.0.admits_unmapped(at.1, len, needed) || (!BY_DEVICE && self.owns(at.0)) {
            return None;
        }
        let mut core = self.enter_now()?;
        // SAFETY: the caller's promise.
        unsafe {
            let (handle, request) = self.request_now(storage, self.is_shared())?;
            prepare(request);
            request.set_place(endpoint.0);
            let waiter = Waiter::Request(request);
            let is_started = if BY_DEVICE {
                core.engine.start_by_device(endpoint, action, at, bytes, waiter)
            } else {
                let is_polled = self.is_polled(&core);
                core.engine.start_short(endpoint, action, at, bytes, (waiter, is_polled))
            };
            if is_started {
                core.await_answer();
            } else if storage.is_none() {
                self.requests.put(handle);
            }
            is_started.then_some(handle)
        }
    }

    /// Changes a word through our own mapping of the peer's region, and returns the old value.
    /// `old_value` takes that too, unless it is empty.
    #[inline(always)]
    pub fn atomic_now(
        &self,
        endpoint: Id,
        (key, address): (&RemoteKey, u64),
        (op, width): (AtomicOp, usize),
        old_value: SpanMut<'_>,
    ) -> Option<u64> {
        let word = key.accessible(address, width, Access::ReadWrite)?;
        let action = Action::Atomic { op, width, fetch: true };
        if key.has_device_atomics() || !atomic::is_word(word.as_ptr() as u64, width) {
            return None;
        }
        let core = self.glance()?;
        let is_allowed = self.has_delivered_all(&core)
            && core.engine.may_access_directly(endpoint, action, (key, address), width);
        drop(core);
        let old = is_allowed.then(|| atomic::apply(word, op).ok())??;
        atomic::store_result(old_value, old);
        Some(old)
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
            && self.send_line(to, Label::tag(tag), bytes.as_span())
        {
            return Ok(Started::Done(0));
        }
        seldom();
        self.send_longer(to, class, tag, from)
    }

    #[inline(never)]
    fn send_longer(&self, to: Id, class: Class, tag: u64, from: Buffer) -> Result<Started> {
        let bytes = from.borrowed().filter(|_| class == Class::Tag);
        match bytes.map_or(Short::Declined, |it| self.send_now(to, Label::tag(tag), it.as_span())) {
            Short::Done => Ok(Started::Done(0)),
            Short::Posted => Ok(self.await_posted(to, || self.request())),
            Short::Declined => {
                self.send(to, (class, tag), Delivery::BySize, from, || self.request())
            }
        }
    }

    #[inline(always)]
    pub(crate) fn receive_pooled(&self, tag: u64, mask: u64, into: Buffer) -> Result<Started> {
        if let Some(bytes) = into.borrowed()
            // SAFETY: a buffer is valid until its operation ends.
            && let Some(handle) = unsafe { self.post_now::<false>((tag, mask), bytes, None, drop) }
        {
            // SAFETY: the handle is a request's.
            return Ok(Started::Pending(unsafe { Request::from_handle(handle) }));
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
        let done = match (action, buffer.borrowed()) {
            (Action::Put { .. } | Action::Get, Some(bytes)) => {
                self.copy_now::<false>(endpoint, action, at, bytes).then_some(0)
            }
            (Action::Atomic { op, width, .. }, Some(bytes)) => {
                self.atomic_now(endpoint, at, (op, width), bytes)
            }
            (_, None) => None,
        };
        if let Some(old) = done {
            return Ok(Started::Done(old));
        }
        out_of_line(move || self.access(endpoint, action, at, buffer, || self.request()))
    }
}

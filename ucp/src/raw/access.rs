//! Starting puts, gets and atomics: through a mapping, by the short path, or from the queue.

use super::worker::Core;
use super::{Action, Buffer, Id, Outcome, Prepare, Started, Worker};
use crate::RemoteKey;
use crate::engine::{Access, Op, Short, Waiter, access_directly};
use crate::memory::atomic;
use std::sync::atomic::Ordering::Relaxed;
use ucs::{Result, SpanMut};

impl Worker {
    /// Whether the key is to a region of this worker's context.
    #[inline(always)]
    pub(super) fn owns(&self, key: &RemoteKey) -> bool {
        key.owner() == self.context().number
    }

    /// Checks an access, and tries it directly or by the short path. Returns an atomic's old value too.
    #[inline(always)]
    fn try_access<const IS_DETACHED: bool>(
        &self,
        endpoint: Id,
        action: Action,
        key: &RemoteKey,
        address: u64,
        buffer: &Buffer,
    ) -> Result<(Short, u64)> {
        let ((len, needed), is_atomic) =
            (action.extent(buffer), matches!(action, Action::Atomic { .. }));
        if is_atomic {
            atomic::check(address, len)?;
        } else if len == 0 {
            return Ok((Short::Done, 0));
        }
        key.check(address, len, needed)?;
        if let Some(bytes) = buffer.borrowed().filter(|_| self.owns(key) && !key.is_mapped())
            && let Some(outcome) =
                self.enter()?.engine.access_own(endpoint, action, (key, address), bytes)
        {
            return outcome.error.map_or(Ok((Short::Done, outcome.word)), Err);
        }
        Ok(match (key.mapped(address, len, is_atomic).transpose()?, buffer.borrowed()) {
            (Some(mapped), _)
                if self.enter()?.engine.may_access_directly(
                    endpoint,
                    action,
                    (key, address),
                    len,
                ) =>
            {
                let outcome = access_directly(action, mapped, buffer);
                (outcome.error.map_or(Ok(Short::Done), Err)?, outcome.word)
            }
            (None, Some(bytes)) if action.wants_no_answer() => {
                let mut core = self.enter()?;
                if IS_DETACHED && !is_atomic {
                    core.alternation.note_access();
                }
                let (engine, at, bytes) = (&mut core.engine, (key, address), bytes.as_span());
                let may_use_device = !is_atomic && key.has_device_key();
                match may_use_device.then(|| engine.put_by_device(endpoint, at, bytes)).flatten() {
                    Some(short) => (short, 0),
                    None => (engine.write_short(endpoint, action, at, bytes), 0),
                }
            }
            _ => (Short::Declined, 0),
        })
    }

    /// Starts a put, a get or an atomic. One that fetches may be an unlock, which vouches for the
    /// accesses before it, so its end waits its turn as a flush's does.
    #[inline(always)]
    pub fn access(
        &self,
        endpoint: Id,
        action: Action,
        (key, address): (&RemoteKey, u64),
        buffer: Buffer,
        prepare: impl Prepare,
    ) -> Result<Started> {
        let (short, old) = self.try_access::<false>(endpoint, action, key, address, &buffer)?;
        let at = (key, address);
        match (short, buffer.borrowed().filter(|_| !key.is_mapped())) {
            (Short::Done, _) if action.fetches() => Ok(self.fetched_in_turn(old, prepare)),
            (Short::Done, _) => Ok(Started::Done(old)),
            (Short::Declined, Some(bytes)) => {
                let request = prepare()?;
                request.set_place(endpoint.0);
                if self.start_short(endpoint, action, at, bytes, Waiter::Request(request)) {
                    return Ok(Started::Pending(request));
                }
                self.queue_access(endpoint, short, action, at, bytes.into(), || Ok(request))
            }
            _ => self.queue_access(endpoint, short, action, at, buffer, prepare),
        }
    }

    /// The atomic has been done, so the lack of a request must not make its caller repeat it.
    #[inline(never)]
    fn fetched_in_turn(&self, word: u64, prepare: impl Prepare) -> Started {
        match self.must_wait_its_turn().then(prepare) {
            Some(Ok(request)) => {
                self.complete_later(request, Outcome { word, ..Outcome::default() })
            }
            _ => Started::Done(word),
        }
    }

    #[inline(always)]
    fn start_short(
        &self,
        endpoint: Id,
        action: Action,
        at: (&RemoteKey, u64),
        bytes: SpanMut<'static>,
        waiter: Waiter,
    ) -> bool {
        let Ok(mut core) = self.enter() else { return false };
        core.await_answer();
        if let (Action::Get, Waiter::Nobody) = (action, waiter) {
            core.alternation.note_access();
        }
        let is_polled = self.is_polled(&core);
        core.engine.start_short(endpoint, action, at, bytes, (waiter, is_polled))
    }

    /// No descriptor would tell a sleeper of a get that is done at once.
    #[inline(always)]
    pub(super) fn is_polled(&self, core: &Core) -> bool {
        !(core.is_armed || self.has_sleepers.load(Relaxed))
    }

    #[inline(never)]
    fn queue_access(
        &self,
        endpoint: Id,
        short: Short,
        action: Action,
        at: (&RemoteKey, u64),
        buffer: Buffer,
        prepare: impl Prepare,
    ) -> Result<Started> {
        let started = self.conclude(endpoint, short, prepare, move |engine, waiter| {
            engine.submit(endpoint, queued(action, at, buffer, waiter))
        })?;
        Ok(if action.fetches() { self.in_turn(started) } else { started })
    }

    /// Whether an access that has started on the endpoint still uses its caller's buffer.
    #[inline(always)]
    pub fn holds_buffers(&self, endpoint: Id) -> bool {
        self.enter().is_ok_and(|core| core.engine.holds_buffers(endpoint))
    }

    /// With no request to call for progress, a program may poll its memory for the answer to a put.
    #[inline(never)]
    pub(super) fn hasten_puts(&self, endpoint: Id) {
        if let Ok(mut core) = self.enter() {
            core.engine.hasten_puts(endpoint);
        }
    }

    /// Like [`access`](Self::access), but only a flush tells of its end and its failure.
    /// Returns whether it is through with the buffer already.
    #[inline(always)]
    pub fn access_detached(
        &self,
        endpoint: Id,
        action: Action,
        (key, address): (&RemoteKey, u64),
        buffer: Buffer,
    ) -> Result<bool> {
        let (short, _) = self.try_access::<true>(endpoint, action, key, address, &buffer)?;
        let (at, waiter) = ((key, address), Waiter::Nobody);
        if short == Short::Declined {
            match buffer.borrowed().filter(|_| !key.is_mapped()) {
                Some(bytes) if self.start_short(endpoint, action, at, bytes, waiter) => {}
                _ => return self.queue_detached(endpoint, action, at, buffer).map(|()| false),
            }
        }
        if short != Short::Done && !matches!(action, Action::Get) && key.has_device_key() {
            self.hasten_puts(endpoint);
        }
        Ok(short != Short::Declined)
    }

    #[inline(never)]
    fn queue_detached(
        &self,
        endpoint: Id,
        action: Action,
        at: (&RemoteKey, u64),
        buffer: Buffer,
    ) -> Result<()> {
        // Only polls can shorten the queue.
        self.enter()?.alternation.note_wait();
        self.change(|engine| engine.submit(endpoint, queued(action, at, buffer, Waiter::Nobody)))?
    }
}

fn queued(action: Action, (key, address): (&RemoteKey, u64), buffer: Buffer, waiter: Waiter) -> Op {
    Op::Access(Access { action, key: key.clone(), address, buffer, waiter, flowing: None })
}

//! Starting and cancelling operations.
//!
//! A call that may end at once takes `prepare`, which makes its request only if one is needed.
//! No call delivers anything: a request that ends inside one comes back as [`Started::Finished`].

use super::worker::Core;
use super::{
    ActiveMessage, Buffer, Claimed, Class, Delivery, Fill, Id, MAX_ACTIVE_HEADER, Outcome, Request,
    Worker,
};
use crate::engine::{Engine, Envelope, Outgoing, Short, Waiter, kind};
use ucs::{Result, bail, error, lock::Guard, out_of_line};
use uct::Message;

/// What became of a call that starts an operation.
#[must_use]
pub enum Started {
    /// It succeeded without a request. The word is an atomic's old value.
    Done(u64),
    /// It ended after its request was made. [Complete](Request::complete) or
    /// [discard](Request::discard) that.
    Finished(Request, Outcome),
    /// Progress will complete the request.
    Pending(Request),
}

impl Started {
    #[inline(always)]
    fn of(request: Request, outcome: Result<Option<Outcome>>) -> Self {
        match outcome {
            Ok(None) => Self::Pending(request),
            Ok(Some(outcome)) => Self::Finished(request, outcome),
            Err(error) => Self::Finished(request, error.into()),
        }
    }
}

/// All of an active message but its data.
#[derive(Clone, Copy, Debug, Default)]
pub struct ActiveSend<'a> {
    /// Which handler it is for.
    pub id: u16,
    /// Handed to the receiving front end as they are.
    pub flags: u16,
    /// At most [`MAX_ACTIVE_HEADER`] bytes, which are copied.
    pub header: &'a [u8],
    /// The choice of protocol.
    pub delivery: Delivery,
}

/// Makes a request for [`Worker::request`]'s worker, with its hooks set.
pub trait Prepare: FnOnce() -> Result<Request> {}
impl<F: FnOnce() -> Result<Request>> Prepare for F {}

impl Worker {
    /// Queues an operation by `submit`, and takes it as far as it goes.
    #[inline(never)]
    pub(super) fn start(
        &self,
        endpoint: Id,
        request: Request,
        submit: impl FnOnce(&mut Engine, Waiter) -> Result<()>,
    ) -> Started {
        Self::start_under(self.enter(), endpoint, request, submit)
    }

    #[inline(always)]
    fn start_under(
        lock: Result<Guard<'_, Core>>,
        endpoint: Id,
        request: Request,
        submit: impl FnOnce(&mut Engine, Waiter) -> Result<()>,
    ) -> Started {
        let outcome = lock.and_then(|mut core| {
            core.is_primed = false;
            let (engine, waiter) = (&mut core.engine, Waiter::Request(request));
            let queued_before = engine.state.hub.events.len();
            request.set_place(endpoint.0);
            submit(engine, waiter)?;
            if engine.state.hub.has_chores() {
                engine.do_chores(false);
            }
            Ok(engine.take_own_outcome(request, queued_before))
        });
        Started::of(request, outcome)
    }

    /// Has `start` try a short path that leaves `request` pending, and says whether it could.
    #[inline(always)]
    pub(super) fn start_unqueued(
        &self,
        endpoint: Id,
        request: Request,
        start: impl FnOnce(&mut Engine, Waiter) -> bool,
    ) -> bool {
        let Ok(mut core) = self.enter() else { return false };
        core.await_answer();
        request.set_place(endpoint.0);
        start(&mut core.engine, Waiter::Request(request))
    }

    /// Follows [`Short::Posted`], with a request that ends when what was posted has left.
    #[inline(always)]
    pub fn await_posted(&self, endpoint: Id, prepare: impl Prepare) -> Started {
        // The message has gone, so the lack of a request must not make the caller resend it.
        let Ok(request) = prepare() else {
            self.hasten_puts(endpoint);
            return Started::Done(0);
        };
        let mut core = match self.enter() {
            Ok(core) => core,
            Err(error) => return Started::Finished(request, error.into()),
        };
        core.is_primed = false;
        request.set_place(endpoint.0);
        let waits = core.engine.await_posted(endpoint, Waiter::Request(request));
        Started::of(request, waits.map(|waits| (!waits).then(Outcome::default)))
    }

    /// Follows up on a try at the short path.
    #[inline(always)]
    pub(super) fn conclude(
        &self,
        endpoint: Id,
        short: Short,
        prepare: impl Prepare,
        submit: impl FnOnce(&mut Engine, Waiter) -> Result<()>,
    ) -> Result<Started> {
        Ok(match short {
            Short::Done => Started::Done(0),
            Short::Posted => out_of_line(|| self.await_posted(endpoint, prepare)),
            Short::Declined => self.start(endpoint, prepare()?, submit),
        })
    }

    /// Sends a tagged message, a synchronous one, or stream bytes, which ignore the tag.
    #[inline(always)]
    pub fn send(
        &self,
        endpoint: Id,
        (class, tag): (Class, u64),
        delivery: Delivery,
        buffer: Buffer,
        prepare: impl Prepare,
    ) -> Result<Started> {
        let bytes = buffer.contiguous();
        let submit = move |engine: &mut Engine, waiter| {
            engine.submit_send(
                endpoint,
                Outgoing { delivery, ..Outgoing::new(class, tag, buffer, waiter) },
            )
        };
        let short = match (class, bytes) {
            (Class::Synchronous, Some(bytes)) => {
                let request = prepare()?;
                let send = |engine: &mut Engine, waiter| {
                    engine.send_synchronous(endpoint, tag, bytes.as_span(), waiter)
                };
                return Ok(match out_of_line(|| self.start_unqueued(endpoint, request, send)) {
                    true => Started::Pending(request),
                    false => self.start(endpoint, request, submit),
                });
            }
            (Class::Tag | Class::Stream, Some(bytes)) => {
                let kind = if class == Class::Tag { kind::TAG } else { kind::STREAM };
                self.enter()?
                    .engine
                    .send_short(endpoint, &Message::new(kind, tag, &[], bytes.as_span()))
            }
            _ => Short::Declined,
        };
        self.conclude(endpoint, short, prepare, submit)
    }

    /// Sends an active message.
    #[inline(always)]
    pub fn send_active(
        &self,
        endpoint: Id,
        message: ActiveSend<'_>,
        buffer: Buffer,
        prepare: impl Prepare,
    ) -> Result<Started> {
        let ActiveSend { id, flags, header, delivery } = message;
        if header.len() > MAX_ACTIVE_HEADER {
            bail!(
                LimitExceeded,
                "an active message's header has at most {MAX_ACTIVE_HEADER} bytes, not {}",
                header.len()
            );
        }
        let word = Envelope { id, flags, header_len: header.len() }.word();
        let short = match buffer.contiguous() {
            Some(bytes) if header.len() <= uct::MAX_HEADER && delivery != Delivery::Rendezvous => {
                self.enter()?.engine.send_short(
                    endpoint,
                    &Message::new(kind::ACTIVE, word, header, bytes.as_span()),
                )
            }
            _ => Short::Declined,
        };
        self.conclude(endpoint, short, prepare, move |engine, waiter| {
            engine.submit_send(
                endpoint,
                Outgoing {
                    header: header.into(),
                    delivery,
                    ..Outgoing::new(Class::Active, word, buffer, waiter)
                },
            )
        })
    }

    /// Posts a receive for the first message whose tag equals `tag` in the bits of `mask`.
    #[inline(always)]
    pub fn receive(&self, tag: u64, mask: u64, buffer: Buffer, request: Request) -> Started {
        Started::of(request, self.change(|engine| engine.receive(tag, mask, buffer, request)))
    }

    /// The same, but it ends at once: with [`would_wait`](super::would_wait) unless the message has
    /// arrived whole.
    pub fn receive_arrived(&self, filter: (u64, u64), buffer: Buffer, request: Request) -> Started {
        Started::of(request, self.change(|engine| engine.receive_arrived(filter, buffer, request)))
    }

    /// The tag and the length of the message that such a receive would match now.
    pub fn probe(&self, tag: u64, mask: u64) -> Option<(u64, usize)> {
        self.enter().ok()?.engine.probe(tag, mask)
    }

    /// Takes that message out of matching.
    #[inline(always)]
    pub fn claim(&self, tag: u64, mask: u64) -> Option<Box<Claimed>> {
        self.change(|engine| engine.claim(tag, mask)).ok()?
    }

    /// Receives a message that was claimed from this worker.
    pub fn receive_claimed(
        &self,
        message: Box<Claimed>,
        buffer: Buffer,
        request: Request,
    ) -> Started {
        let receive = |engine: &mut Engine| {
            let queued_before = engine.state.hub.events.len();
            let outcome = engine.receive_claimed(message, buffer, Waiter::Request(request));
            outcome.or_else(|| engine.take_own_outcome(request, queued_before))
        };
        Started::of(request, self.change(receive))
    }

    /// Drops a claimed message, so that its send completes.
    pub fn release_claimed(&self, message: Box<Claimed>) {
        let _ =
            self.change(|engine| engine.receive_claimed(message, Buffer::EMPTY, Waiter::Nobody));
    }

    /// Receives the data of an active message that this worker delivered, wherever it is.
    pub fn receive_active(
        &self,
        message: ActiveMessage,
        buffer: Buffer,
        request: Request,
    ) -> Started {
        request.set_place(message.endpoint().0);
        Started::of(
            request,
            self.change(|engine| engine.receive_active(message, buffer, Waiter::Request(request))),
        )
    }

    /// Like [`receive_active`](Self::receive_active), but the caller keeps the header and must
    /// release the message.
    pub fn read_active(
        &self,
        message: &mut ActiveMessage,
        buffer: Buffer,
        request: Request,
    ) -> Started {
        request.set_place(message.endpoint().0);
        Started::of(
            request,
            self.change(|engine| engine.read_active(message, buffer, Waiter::Request(request))),
        )
    }

    /// Fails the send of a message whose data is still with its sender. It is yet to be released.
    pub fn refuse_active(&self, message: &mut ActiveMessage, why: &ucs::Error) {
        let _ = self.change(|engine| engine.decline_offer(message, Some(why)));
    }

    /// Aligns a message's data. Returns false if that has failed, and with it the endpoint, as
    /// when there is no room for a message that arrives.
    #[cold]
    pub fn align_active(&self, message: &mut ActiveMessage, alignment: usize) -> bool {
        let Err(why) = message.align(alignment) else { return true };
        let _ = self.change(|engine| engine.state.abort(message.endpoint(), why));
        false
    }

    /// Drops an active message that this worker delivered.
    pub fn release_active(&self, message: ActiveMessage) {
        if let Ok(mut core) = self.enter() {
            core.change(|engine| engine.release_active(message));
        }
    }

    /// Receives from an endpoint's stream. Unless it `may_wait`, it ends at once. Otherwise it is
    /// not seen to end before an earlier one, whose bytes come first.
    pub fn receive_stream(
        &self,
        endpoint: Id,
        buffer: Buffer,
        (fill, may_wait): (Fill, bool),
        request: Request,
    ) -> Started {
        request.mark_as_stream_read();
        // Another thread may be in the callback of the bytes before these.
        let lock = if may_wait { self.enter() } else { self.enter_between_callbacks() };
        let started = Self::start_under(lock, endpoint, request, |engine, waiter| {
            engine.receive_stream(endpoint, buffer, (fill, may_wait), waiter)
        });
        if may_wait { self.after_earlier_events(started) } else { started }
    }

    /// Leaves a receive that has ended at once for progress, if other events come before it. Its
    /// message may answer a send whose callback waits, or follow one whose receive's does.
    ///
    /// In a callback that holds for one with a callback, as a client may post each next receive
    /// from the last. If it waits there too, callbacks nest one level and no deeper.
    #[inline(always)]
    pub fn after_earlier_events(&self, started: Started) -> Started {
        match started {
            Started::Finished(request, outcome)
                if request.has_callback() && self.is_in_outermost_callback() =>
            {
                self.complete_later(request, outcome)
            }
            _ => self.in_turn(started),
        }
    }

    /// Takes what an endpoint's stream has buffered, behind `headroom` zeroes.
    pub fn take_stream(&self, endpoint: Id, headroom: usize) -> Result<Option<Vec<u8>>> {
        self.change(|engine| engine.take_stream(endpoint, headroom))?
    }

    /// The same, once any callback that another thread is in has returned. It may be of earlier bytes.
    pub fn take_stream_between_callbacks(
        &self,
        endpoint: Id,
        headroom: usize,
    ) -> Result<Option<Vec<u8>>> {
        self.enter_between_callbacks()?.change(|engine| engine.take_stream(endpoint, headroom))
    }

    /// An endpoint whose stream has got bytes since it was last returned.
    pub fn next_readable(&self) -> Option<Id> {
        self.enter().ok()?.engine.next_readable()
    }

    /// Completes a tag receive as cancelled, here and now, if no message has matched it.
    ///
    /// # Safety
    /// The request must have been started on this worker, and be the caller's.
    pub unsafe fn cancel_receive(&self, request: Request) -> bool {
        // UCX takes no lock to ignore any other request, so its caller may hold what callbacks take.
        if self.needs_turn_for(request)
            && !self.enter().is_ok_and(|mut it| it.engine.state.hub.posted.holds(request))
        {
            return false;
        }
        let cancel = || {
            let Ok(mut core) = self.enter() else { return false };
            if !core.engine.cancel_receive(request) {
                return false;
            }
            let waker = core.sleepers.remove(request);
            drop(core);
            // SAFETY: the engine has just given it up.
            unsafe { request.complete(error!(Cancelled, "the receive was cancelled").into()) };
            waker.into_iter().for_each(std::task::Waker::wake);
            true
        };
        // SAFETY: the caller's promise.
        unsafe { self.in_turn_for(request, cancel) }
    }

    /// Asks for any operation to be withdrawn. It then completes as cancelled, or as it would have.
    ///
    /// # Safety
    /// As for [`cancel_receive`](Self::cancel_receive).
    pub unsafe fn cancel(&self, request: Request) {
        // SAFETY: the caller's promise.
        if unsafe { request.status().is_none() && !self.cancel_receive(request) } {
            let _ = self.change(|engine| engine.cancel_on_endpoint(request));
        }
    }

    /// Ends an operation that its peer does not give back, by failing its endpoint with `error`.
    pub fn abort_for(&self, request: Request, error: &ucs::Error) {
        let _ = self.change(|engine| engine.state.abort_for(Waiter::Request(request), error));
    }
}

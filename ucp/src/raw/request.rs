//! A request: the library's state, just before the address that the client knows it by.
//!
//! 1. From its start until its completion, a request is the library's. Its holder may only ask
//!    whether it is complete, cancel it, or release it.
//! 2. Once it is complete, the holder may read the outcome, until releasing it.
//! 3. A pooled request is recycled by whichever of the two lets go last. An external one is the
//!    caller's storage, which the library does not touch after marking it complete.

use super::hooks::{Hooks, Notify, Settling, as_callback, is_in_callback};
use super::{Outcome, Worker};
use std::mem::offset_of;
use std::ptr::NonNull;
use ucs::{Error, ErrorKind, pool::LINK, request_state::RequestState, seldom};

/// How a request ended, without the text of its error.
#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    /// Why it failed, if it did.
    pub failure: Option<ErrorKind>,
    /// The sender's tag, or the old value of a fetching atomic.
    pub word: u64,
    /// As in [`Outcome::len`].
    pub len: usize,
}

/// Whether the `settle` hook is at work on a [part](Settling::Part), which may call progress.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
enum Part {
    None,
    Settling,
    /// The completion has come meanwhile, and its outcome waits in the header.
    Overtaken,
}

/// All zeroes are a header with nothing to drop or run.
#[repr(C)]
struct Header {
    state: RequestState,
    is_pooled: bool,
    /// The bytes between the header and the handle, which a caller may have left unaligned.
    padding: u8,
    part: Part,
    reads_stream: bool,
    failure: Option<ErrorKind>,
    word: u64,
    len: usize,
    worker: *const Worker,
    /// Where to look in order to cancel it: a posted receive's node, or an endpoint's id.
    /// In a chain, where it is too late for that, the address of the next.
    place: u64,
    hooks: Hooks,
    /// Only in pooled requests, since nothing would free them in an external one.
    error: Option<Error>,
    remains: Option<Box<Box<dyn Send>>>,
}

// The pool's link must not spoil a clean header.
const _: () = assert!(Request::OFFSET - size_of::<Header>() + offset_of!(Header, word) == LINK);

/// A pointer to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request(NonNull<Header>);

// SAFETY: the rules above, and the state's orderings, say which thread may touch what.
unsafe impl Send for Request {}
// SAFETY: as above.
unsafe impl Sync for Request {}

impl Request {
    /// The room that an external request needs before its handle.
    pub const SIZE: usize = (size_of::<Header>() + align_of::<Header>() - 1).next_multiple_of(16);
    /// Where a pooled request's handle lies in its block.
    pub(super) const OFFSET: usize = size_of::<Header>().next_multiple_of(16);

    /// # Safety
    /// `handle` must have [`Request::SIZE`] bytes before it.
    #[inline(always)]
    pub unsafe fn from_handle(handle: NonNull<u8>) -> Self {
        let end = handle.as_ptr().map_addr(|address| address & !(align_of::<Header>() - 1));
        // SAFETY: the caller's promise.
        Self(unsafe { NonNull::new_unchecked(end.cast::<Header>().sub(1)) })
    }

    /// Makes a pending request of the storage before `handle`.
    ///
    /// # Safety
    /// The storage must stay valid until the request is complete. If pooled, it must be clean.
    #[inline(always)]
    pub(super) unsafe fn begin(
        handle: NonNull<u8>,
        worker: &Worker,
        is_pooled: bool,
        is_shared: bool,
    ) -> Self {
        let padding = if is_pooled { 0 } else { handle.addr().get() % align_of::<Header>() };
        // SAFETY: the caller's promise. Fields are written one by one, as the rest may be junk.
        unsafe {
            let request = Self(handle.sub(size_of::<Header>() + padding).cast());
            let header = request.0.as_ptr();
            (&raw mut (*header).state).write(RequestState::new(is_shared));
            (*header).is_pooled = is_pooled;
            (*header).padding = padding as u8;
            ((*header).part, (*header).reads_stream) = (Part::None, false);
            (*header).worker = worker;
            (*header).place = 0;
            ((*header).hooks.settle, (*header).hooks.notify) = (None, None);
            request
        }
    }

    #[inline(always)]
    pub(crate) fn set_place(self, place: u64) {
        // SAFETY: it has not been started, or it is pending and the worker's lock is held.
        unsafe { (*self.0.as_ptr()).place = place };
    }

    pub(crate) fn mark_as_stream_read(self) {
        // SAFETY: it has not been started.
        unsafe { (*self.0.as_ptr()).reads_stream = true };
    }

    pub(crate) fn is_stream_read(self) -> bool {
        // SAFETY: the caller holds its event, and the mark does not change.
        unsafe { (*self.0.as_ptr()).reads_stream }
    }

    /// Completes a success with nothing to settle under the worker's lock, unless that would run or
    /// drop anything. Its holder is this thread, which has no way to look before the lock is left.
    #[inline(always)]
    pub(crate) fn complete_in_place(self, word: u64, len: usize) -> bool {
        let header = self.0.as_ptr();
        // SAFETY: rule 1, since the engine calls this as it gives a pending request up.
        unsafe {
            let is_plain = (*header).hooks.notify.is_none() && (*header).state.finish_here();
            if is_plain {
                ((*header).failure, (*header).word, (*header).len) = (None, word, len);
            }
            is_plain
        }
    }

    /// The same for an external one that other threads may watch. Its bytes must be in place.
    #[inline(always)]
    pub(crate) fn complete_external(self, word: u64, len: usize) -> bool {
        let header = self.0.as_ptr();
        // SAFETY: as above. An external request is neither released nor silenced.
        unsafe {
            let is_plain = !(*header).is_pooled && (*header).hooks.notify.is_none();
            if is_plain {
                self.note_received(word, len);
                (*header).state.finish_unrivalled();
            }
            is_plain
        }
    }

    #[inline(always)]
    pub(crate) fn has_callback(self) -> bool {
        // SAFETY: the engine holds only pending requests, whose hooks do not change.
        unsafe { (*self.0.as_ptr()).hooks.notify.is_some() }
    }

    /// Whether anybody would learn of its outcome, were it to end now.
    pub(crate) fn is_heard(self) -> bool {
        // SAFETY: the engine holds only pending requests.
        unsafe { (*self.0.as_ptr()).state.is_heard(self.has_callback()) }
    }

    /// Writes the outcome of a success, which is to be [announced](Self::announce_received) later.
    #[inline(always)]
    pub(super) fn note_received(self, word: u64, len: usize) {
        let header = self.0.as_ptr();
        // SAFETY: rule 1, since only pending requests are completed or put in a chain.
        unsafe { ((*header).failure, (*header).word, (*header).len) = (None, word, len) };
    }

    #[inline(always)]
    pub(super) fn received(self) -> (u64, usize) {
        // SAFETY: a chain holds only pending requests, whose outcomes are noted.
        unsafe { ((*self.0.as_ptr()).word, (*self.0.as_ptr()).len) }
    }

    #[inline(always)]
    pub(super) fn link_to(self, next: Self) {
        self.set_place(next.0.expose_provenance().get() as u64);
    }

    #[inline(always)]
    pub(super) fn linked(self) -> Option<Self> {
        NonNull::new(std::ptr::with_exposed_provenance_mut(self.place() as usize)).map(Self)
    }

    #[inline(always)]
    pub(crate) fn has_nothing_to_settle(self) -> bool {
        // SAFETY: the engine holds only pending requests, whose hooks do not change.
        unsafe { (*self.0.as_ptr()).hooks.settle.is_none() }
    }

    #[inline(always)]
    pub(crate) fn place(self) -> u64 {
        // SAFETY: the caller holds the worker's lock, and the request or its event, and nobody writes
        // to a chain once it is an event.
        unsafe { (*self.0.as_ptr()).place }
    }
}

/// # Safety
/// Each of these needs a request that the caller holds, and follows the module's rules.
#[allow(clippy::missing_safety_doc, reason = "stated once, above")]
impl Request {
    /// The address that the client knows it by, where the client's own bytes begin.
    #[inline(always)]
    pub unsafe fn handle(self) -> NonNull<u8> {
        // SAFETY: the header ends this far before the handle.
        unsafe { self.0.add(1).cast::<u8>().add((*self.0.as_ptr()).padding.into()) }
    }

    /// The worker that it was made on.
    #[inline(always)]
    pub unsafe fn worker<'a>(self) -> &'a Worker {
        // SAFETY: a worker outlives its requests.
        unsafe { &*(*self.0.as_ptr()).worker }
    }

    /// Sets the hooks, before the request is started.
    #[inline(always)]
    pub unsafe fn set_hooks(self, hooks: Hooks) {
        // SAFETY: nobody else knows of the request yet.
        unsafe { (*self.0.as_ptr()).hooks = hooks };
    }

    /// The front end's words, if it has set hooks.
    pub unsafe fn words(self) -> [usize; 3] {
        // SAFETY: they do not change once the request has started.
        unsafe { (*self.0.as_ptr()).hooks.words }
    }

    /// How it ended, once it has.
    #[inline(always)]
    pub unsafe fn status(self) -> Option<Status> {
        let header = self.0.as_ptr();
        // SAFETY: rule 2.
        unsafe {
            let status =
                || Status { failure: (*header).failure, word: (*header).word, len: (*header).len };
            (*header).state.is_complete().then(status)
        }
    }

    /// Once a pooled request has ended, takes its outcome and releases it.
    #[inline(always)]
    pub unsafe fn take_outcome(self) -> Option<Outcome> {
        // SAFETY: rule 2.
        unsafe {
            self.take_now().or_else(|| {
                let Status { word, len, .. } = self.status()?;
                Some(Outcome { error: self.release_with_error(), word, len })
            })
        }
    }

    /// The same, if it is one thread's and has succeeded. It calls nothing.
    #[inline(always)]
    pub unsafe fn take_now(self) -> Option<Outcome> {
        let header = self.0.as_ptr();
        // SAFETY: rules 2 and 3. Only a failure or `release_with` leaves anything to drop.
        unsafe {
            if !(*header).state.is_over_here() || (*header).failure.is_some() {
                return None;
            }
            let (word, len) = self.received();
            (*header).state.release_here();
            self.worker().requests.put_alone(self.0.add(1).cast());
            Some(Outcome { error: None, word, len })
        }
    }

    #[inline(never)]
    unsafe fn release_with_error(self) -> Option<Error> {
        // SAFETY: rule 2.
        unsafe {
            let error = (*self.0.as_ptr()).error.take();
            self.release(true);
            error
        }
    }

    /// [`release`](Self::release), for a pooled request of one thread's that has succeeded.
    /// It calls nothing, and returns false for any other.
    #[inline(always)]
    pub unsafe fn release_now(self) -> bool {
        // SAFETY: the caller holds it.
        unsafe { (*self.0.as_ptr()).is_pooled && self.take_now().is_some() }
    }

    /// Lets go of it, complete or not. With `mute`, its `notify` hook will not run.
    #[inline(always)]
    pub unsafe fn release(self, mute: bool) {
        let header = self.0.as_ptr();
        // SAFETY: rule 3.
        unsafe {
            if (*header).is_pooled && (*header).state.release(mute) {
                self.recycle();
            }
        }
    }

    /// Once this returns, its `notify` hook is not running on another thread, and never will.
    /// A callback does not wait, since it may be that hook, or what the hook waits for.
    pub unsafe fn silence(self) {
        // SAFETY: the caller still holds it.
        let (state, is_pooled) =
            unsafe { (&(*self.0.as_ptr()).state, (*self.0.as_ptr()).is_pooled) };
        if is_pooled && state.is_threaded() && !is_in_callback() {
            state.silence();
        }
    }

    /// Lets go of a pooled request, and has `remains` dropped once it is complete.
    pub unsafe fn release_with(self, remains: Box<dyn Send>) {
        // SAFETY: the library reads this field only after it has seen the release.
        unsafe {
            (*self.0.as_ptr()).remains = Some(Box::new(remains));
            self.release(true);
        }
    }

    /// Completes it and runs its hooks. A front end calls this for [`Started::Finished`].
    ///
    /// [`Started::Finished`]: super::Started::Finished
    #[inline(always)]
    pub unsafe fn complete(self, outcome: Outcome) {
        let header = self.0.as_ptr();
        // SAFETY: rule 1.
        unsafe {
            let (status, error) = self.record(outcome);
            if (*header).is_pooled && error.is_some() {
                (*header).error = error;
            }
            self.announce(status);
        }
    }

    /// Tells the `settle` hook of a [part](Settling::Part), unless it is at work on an earlier one.
    pub(super) unsafe fn settle_part(self, len: usize) {
        let header = self.0.as_ptr();
        // SAFETY: rule 1, since its completion is behind this in the events, and then waits for it.
        unsafe {
            let (Some(settle), Part::None) = ((*header).hooks.settle, (*header).part) else {
                return;
            };
            (*header).part = Part::Settling;
            settle(&self.words(), Settling::Part(len));
            if (&raw mut (*header).part).replace(Part::None) == Part::Overtaken {
                let (error, (word, len)) = ((*header).error.take(), self.received());
                self.complete(Outcome { error, word, len });
            }
        }
    }

    /// [`complete`](Self::complete), once the `settle` hook is not at work.
    #[inline(always)]
    pub(super) unsafe fn complete_in_turn(self, outcome: Outcome) {
        let header = self.0.as_ptr();
        // SAFETY: rule 1. There is no error to drop yet, and an external request has junk there.
        unsafe {
            if (*header).part == Part::None {
                return self.complete(outcome);
            }
            seldom();
            (&raw mut (*header).error).write(outcome.error);
            ((*header).word, (*header).len) = (outcome.word, outcome.len);
            (*header).part = Part::Overtaken;
        }
    }

    /// [`complete`](Self::complete), for a success with nothing to settle.
    #[inline(always)]
    pub(super) unsafe fn complete_plainly(self, word: u64, len: usize) {
        self.note_received(word, len);
        // SAFETY: rule 1.
        unsafe { self.announce(Status { failure: None, word, len }) };
    }

    /// [`complete`](Self::complete), for a member of a chain. `known` is its `notify` hook, if the caller knows that.
    #[inline(always)]
    pub(super) unsafe fn announce_received(self, known: Option<Notify>) {
        // SAFETY: rule 1. Only a request that has the hook joins a chain.
        unsafe {
            if !self.has_nothing_to_settle() {
                seldom();
                return self.settle_received();
            }
            let (word, len) = self.received();
            let notify = known.or((*self.0.as_ptr()).hooks.notify).unwrap_unchecked();
            if self.call_back(notify, Status { failure: None, word, len }) {
                self.let_go();
            }
        }
    }

    #[inline(never)]
    unsafe fn settle_received(self) {
        let (word, len) = self.received();
        // SAFETY: rule 1.
        unsafe { self.complete(Outcome { error: None, word, len }) };
    }

    #[inline(always)]
    unsafe fn announce(self, status: Status) {
        let header = self.0.as_ptr();
        // SAFETY: rule 1.
        unsafe {
            let is_held = match (*header).hooks.notify {
                Some(notify) if (*header).state.is_threaded() => {
                    seldom();
                    as_callback(move || self.call_back(notify, status))
                }
                Some(notify) => self.call_back(notify, status),
                None => true,
            };
            if is_held {
                self.let_go();
            }
        }
    }

    /// Marks it complete and runs the hook. Returns whether the library still holds it.
    #[inline(always)]
    unsafe fn call_back(self, notify: Notify, Status { failure, word, len }: Status) -> bool {
        let header = self.0.as_ptr();
        // SAFETY: rules 1 and 3. What is needed after the completion is read before it.
        unsafe {
            let (is_pooled, [first, second, _]) = ((*header).is_pooled, (*header).hooks.words);
            let handle = self.handle();
            if (*header).state.complete() {
                notify(handle.as_ptr(), (first, second), failure, (word, len));
            }
            is_pooled
        }
    }

    #[inline(always)]
    unsafe fn let_go(self) {
        // SAFETY: rule 3.
        unsafe {
            if (*self.0.as_ptr()).state.finish() {
                self.recycle();
            }
        }
    }

    /// Ends a request that the client will never see, without notifying. A pooled one is
    /// recycled, and an external one is left complete.
    #[inline(always)]
    pub unsafe fn discard(self, outcome: Outcome) -> Outcome {
        let header = self.0.as_ptr();
        // SAFETY: nobody else knows of the request.
        unsafe {
            let (Status { word, len, .. }, error) = self.record(outcome);
            if (*header).is_pooled {
                self.worker().requests.put(self.handle());
            } else {
                (*header).state.finish_unrivalled();
            }
            Outcome { error, word, len }
        }
    }

    #[inline(always)]
    unsafe fn record(self, mut outcome: Outcome) -> (Status, Option<Error>) {
        let header = self.0.as_ptr();
        // SAFETY: rule 1.
        unsafe {
            if let Some(settle) = (*header).hooks.settle {
                (*header).hooks.settle = None;
                settle(&(*header).hooks.words, Settling::End(&mut outcome));
            }
            let Outcome { error, word, len } = outcome;
            let failure = error.as_ref().map(Error::kind);
            ((*header).failure, (*header).word, (*header).len) = (failure, word, len);
            (Status { failure, word, len }, error)
        }
    }

    #[inline(always)]
    unsafe fn recycle(self) {
        let header = self.0.as_ptr();
        // SAFETY: both holders have let go.
        unsafe {
            if (*header).error.is_some() || (*header).remains.is_some() {
                self.clean();
            }
            self.worker().requests.put(self.0.add(1).cast());
        }
    }

    #[cold]
    unsafe fn clean(self) {
        // SAFETY: nobody else holds the request.
        unsafe { drop(((*self.0.as_ptr()).error.take(), (*self.0.as_ptr()).remains.take())) };
    }

    /// Frees what a pooled request, in use or not, still holds when its worker has ended.
    pub(super) unsafe fn dismantle(self) {
        // SAFETY: the engine has let go of it.
        unsafe {
            let hooks = &mut (*self.0.as_ptr()).hooks;
            hooks
                .settle
                .take()
                .into_iter()
                .for_each(|settle| settle(&hooks.words, Settling::Abandoned));
            self.clean();
        }
    }
}

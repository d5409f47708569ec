//! Operations on borrowed buffers that overlap.

use super::buffers::{borrow, borrow_mut};
use super::lending::Start;
use super::request::{Conclude, cancelled_after};
use super::{rma, tags};
use crate::raw::{Action, Buffer, Class};
use crate::{
    Endpoint, Failed, Filter, Received, RemoteKey, Request, Result, Single, Threading, Worker,
};
use std::cell::{RefCell, RefMut};
use std::marker::PhantomData;
use std::time::{Duration, Instant};
use ucs::stopwatch::Stopwatch;

/// How long a scope waits for one operation before it looks at the others.
const FIRST_LOOK: Duration = Duration::from_millis(5);
const LONGEST_LOOK: Duration = Duration::from_millis(500);

/// Starts operations whose buffers are borrowed for `'env`. See [`Worker::scope`].
pub struct Scope<'env, M: Threading = Single> {
    worker: Worker<M>,
    operations: RefCell<Vec<Option<Loan<M>>>>,
    /// The places there whose tickets have been redeemed, so that a long scope does not grow.
    vacancies: RefCell<Vec<usize>>,
    /// Once a wait has timed out: the operations that were given up, and have yet to end.
    overdue: RefCell<Option<Vec<Loan<M>>>>,
    /// Invariant, so that no shorter borrow can pass for `'env`.
    borrows: PhantomData<fn(&'env ()) -> &'env ()>,
}

super::opaque_debug!(Scope<'env, M: Threading>);

/// An operation that has borrowed its buffer. However it is dropped, it ends first.
struct Loan<M: Threading>(Request<Received, (), M>);

impl<M: Threading> Loan<M> {
    #[inline(always)]
    fn wait(mut self) -> Result<Received> {
        Ok(self.0.take()?)
    }

    /// Waits, unless one of the `others` fails first. That is looked for only now and then, which
    /// costs a short wait nothing, and serves those on other workers too.
    #[inline(always)]
    fn wait_beside(mut self, others: &mut [Option<Self>]) -> Result<Received> {
        let mut patience = FIRST_LOOK;
        while !(self.0.is_complete() || others.is_empty() || self.0.ends_within(patience)) {
            for other in &mut *others {
                other.take_if(|it| it.0.ends_within(Duration::ZERO)).map(Self::wait).transpose()?;
            }
            patience = (2 * patience).min(LONGEST_LOOK);
        }
        self.wait()
    }
}

impl<M: Threading> Drop for Loan<M> {
    fn drop(&mut self) {
        if !self.0.is_complete() {
            self.0.cancel();
            drop(self.0.take());
        }
    }
}

/// One operation of a [`Scope`], for [`Scope::wait`].
#[derive(Debug)]
pub struct Ticket<'scope> {
    /// The address of its scope, which is no other's while that is borrowed.
    issuer: usize,
    place: usize,
    borrow: PhantomData<&'scope ()>,
}

impl<M: Threading> Worker<M> {
    /// Runs `start`, and then waits for the operations that it has started. If it fails, or one
    /// of them does, the rest are cancelled first, and that error is returned.
    ///
    /// ```
    /// fn exchange(peer: &ucp::Endpoint, ours: &[u8], theirs: &mut [u8]) -> ucp::Result<()> {
    ///     peer.worker().scope(|scope| {
    ///         scope.send(peer, 7, ours);
    ///         scope.recv(7, theirs);
    ///         Ok(())
    ///     })
    /// }
    /// ```
    ///
    /// A buffer must outlive the scope:
    ///
    /// ```compile_fail,E0597
    /// fn run(worker: &ucp::Worker) -> ucp::Result<()> {
    ///     worker.scope(|scope| {
    ///         let mut buffer = [0; 8];
    ///         scope.recv(7, &mut buffer);
    ///         Ok(())
    ///     })
    /// }
    /// ```
    ///
    /// And it stays borrowed until the scope ends:
    ///
    /// ```compile_fail,E0502
    /// fn run(worker: &ucp::Worker, mut buffer: [u8; 8]) -> ucp::Result<()> {
    ///     worker.scope(|scope| {
    ///         scope.recv(7, &mut buffer);
    ///         Ok(println!("{buffer:?}"))
    ///     })
    /// }
    /// ```
    pub fn scope<'env, T>(&self, start: impl FnOnce(&Scope<'env, M>) -> Result<T>) -> Result<T> {
        let (operations, vacancies, overdue) = Default::default();
        let scope =
            Scope { worker: self.clone(), operations, vacancies, overdue, borrows: PhantomData };
        let value = start(&scope)?;
        let mut operations = &mut scope.operations.borrow_mut()[..];
        while let [first, later @ ..] = operations {
            first.take().map(|loan| loan.wait_beside(later)).transpose()?;
            operations = later;
        }
        Ok(value)
    }
}

impl<'env, M: Threading> Scope<'env, M> {
    #[inline(always)]
    fn start(&self, worker: &Worker<M>, buffer: Buffer, start: impl Start) -> Ticket<'_> {
        let conclude = |(), received, error| Failed::check((), received, error).map(|()| received);
        let mut operations = self.operations.borrow_mut();
        let request = Request::start(
            worker,
            (),
            Conclude::By(conclude),
            #[inline(always)]
            |raw, ()| start(raw, buffer),
        );
        let place = self.vacancies.borrow_mut().pop().unwrap_or(operations.len());
        match operations.get_mut(place) {
            Some(vacancy) => *vacancy = Some(Loan(request)),
            None => operations.push(Some(Loan(request))),
        }
        Ticket { issuer: self.address(), place, borrow: PhantomData }
    }

    #[inline(always)]
    fn write_from(
        &self,
        endpoint: &Endpoint<M>,
        bytes: &'env [u8],
        start: impl Start,
    ) -> Ticket<'_> {
        // SAFETY: the scope, which its user cannot forget, ends its operations within `'env`.
        self.start(endpoint.worker(), unsafe { borrow(bytes) }, start)
    }

    #[inline(always)]
    fn read_into(
        &self,
        worker: &Worker<M>,
        bytes: &'env mut [u8],
        start: impl Start,
    ) -> Ticket<'_> {
        // SAFETY: as above.
        self.start(worker, unsafe { borrow_mut(bytes) }, start)
    }

    /// Starts an [`Endpoint::send`].
    pub fn send(&self, endpoint: &Endpoint<M>, tag: u64, bytes: &'env [u8]) -> Ticket<'_> {
        self.write_from(endpoint, bytes, tags::send(endpoint.id, Class::Tag, tag))
    }

    /// Starts a [`Worker::recv`].
    pub fn recv(&self, filter: impl Into<Filter>, buffer: &'env mut [u8]) -> Ticket<'_> {
        let ticket = self.read_into(&self.worker, buffer, filter.into().receive());
        self.operations.borrow_mut()[ticket.place].iter_mut().for_each(|it| it.0.note_receive());
        ticket
    }

    /// Starts an [`Endpoint::put`].
    pub fn put(
        &self,
        endpoint: &Endpoint<M>,
        key: &RemoteKey,
        offset: usize,
        bytes: &'env [u8],
    ) -> Ticket<'_> {
        self.write_from(endpoint, bytes, rma::access(endpoint.id, rma::PUT, key, offset))
    }

    /// Starts an [`Endpoint::get`].
    pub fn get(
        &self,
        endpoint: &Endpoint<M>,
        key: &RemoteKey,
        offset: usize,
        buffer: &'env mut [u8],
    ) -> Ticket<'_> {
        self.read_into(
            endpoint.worker(),
            buffer,
            rma::access(endpoint.id, Action::Get, key, offset),
        )
    }

    /// Waits for one of this scope's operations. For a receive, the result says what it got.
    pub fn wait(&self, ticket: Ticket<'_>) -> Result<Received> {
        self.redeem(ticket)?.wait()
    }

    /// Like [`wait`](Self::wait), but after `timeout` it cancels and fails with
    /// [`TimedOut`](crate::ErrorKind::TimedOut). A send may then still arrive, and a receive whose
    /// long message was arriving fails as [`Discarded`](crate::ErrorKind::Discarded) instead.
    ///
    /// The scope cannot return while a peer has any of its buffers. So after a time-out, a peer
    /// that keeps one for a further `FERRULE_CLOSE_TIMEOUT` has its endpoint failed.
    pub fn wait_timeout(&self, ticket: Ticket<'_>, timeout: Duration) -> Result<Received> {
        let mut loan = self.redeem(ticket)?;
        if loan.0.ends_within(timeout) {
            return loan.wait();
        }
        let withdrawal = loan.0.withdraw_after(timeout);
        let mut overdue = RefMut::map(self.overdue.borrow_mut(), Option::get_or_insert_default);
        if let Err(error) = withdrawal {
            overdue.push(loan);
            return Err(error);
        }
        loan.wait().map_err(|error| cancelled_after(timeout, error))
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn redeem(&self, ticket: Ticket<'_>) -> Result<Loan<M>> {
        let is_ours = ticket.issuer == self.address();
        let loan = is_ours.then(|| self.operations.borrow_mut()[ticket.place].take()).flatten();
        let loan =
            loan.ok_or_else(|| ucs::error!(InvalidInput, "the ticket is another scope's"))?;
        self.vacancies.borrow_mut().push(ticket.place);
        Ok(loan)
    }
}

impl<M: Threading> Drop for Scope<'_, M> {
    fn drop(&mut self) {
        let operations = self.operations.get_mut();
        operations.iter_mut().flatten().for_each(|loan| loan.0.cancel());
        let Some(overdue) = self.overdue.get_mut() else { return };
        let (mut stopwatch, limit) =
            (Stopwatch::start(Instant::now()), self.worker.raw().close_timeout());
        for Loan(request) in operations.iter().flatten().chain(&*overdue) {
            if !stopwatch.wait(limit, |slice| request.completes_within(slice)) {
                request.abort(&ucs::error!(
                    TimedOut,
                    "the peer kept a borrowed buffer for {limit:?} (FERRULE_CLOSE_TIMEOUT)"
                ));
            }
        }
    }
}

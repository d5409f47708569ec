//! Operations on borrowed buffers that overlap.

use super::buffers::{borrow, borrow_mut};
use super::lending::Start;
use super::{rma, tags};
use crate::raw::{Action, Buffer, Class, Outcome};
use crate::{
    Endpoint, Failed, Filter, Received, RemoteKey, Request, Result, Single, Threading, Worker,
};
use std::cell::RefCell;
use std::marker::PhantomData;

/// Starts operations whose buffers are borrowed for `'env`. See [`Worker::scope`].
pub struct Scope<'env, M: Threading = Single> {
    worker: Worker<M>,
    operations: RefCell<Vec<Option<Request<Received, (), M>>>>,
    /// Invariant, so that no shorter borrow can pass for `'env`.
    borrows: PhantomData<fn(&'env ()) -> &'env ()>,
}

super::opaque_debug!(Scope<'env, M: Threading>);

/// One operation of a [`Scope`], for [`Scope::wait`].
#[derive(Debug)]
pub struct Ticket(usize);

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
        let scope =
            Scope { worker: self.clone(), operations: RefCell::default(), borrows: PhantomData };
        let value = start(&scope)?;
        for operation in scope.operations.borrow_mut().iter_mut() {
            operation.take().map(Request::wait).transpose()?;
        }
        Ok(value)
    }
}

impl<'env, M: Threading> Scope<'env, M> {
    #[inline]
    fn start(&self, worker: &Worker<M>, buffer: Buffer, start: impl Start) -> Ticket {
        let conclude = |(), outcome: Outcome| {
            let received = Received { tag: outcome.word, len: outcome.len };
            Failed::check((), outcome).map(|()| received)
        };
        let mut operations = self.operations.borrow_mut();
        operations.push(Some(Request::start(worker, (), conclude, |raw, ()| start(raw, buffer))));
        Ticket(operations.len() - 1)
    }

    #[inline]
    fn write_from(&self, endpoint: &Endpoint<M>, bytes: &'env [u8], start: impl Start) -> Ticket {
        // SAFETY: the scope, which its user cannot forget, ends its operations within `'env`.
        self.start(endpoint.worker(), unsafe { borrow(bytes) }, start)
    }

    #[inline]
    fn read_into(&self, worker: &Worker<M>, bytes: &'env mut [u8], start: impl Start) -> Ticket {
        // SAFETY: as above.
        self.start(worker, unsafe { borrow_mut(bytes) }, start)
    }

    /// Starts an [`Endpoint::send`].
    pub fn send(&self, endpoint: &Endpoint<M>, tag: u64, bytes: &'env [u8]) -> Ticket {
        self.write_from(endpoint, bytes, tags::send(endpoint.id, Class::Tag, tag))
    }

    /// Starts a [`Worker::recv`].
    pub fn recv(&self, filter: impl Into<Filter>, buffer: &'env mut [u8]) -> Ticket {
        self.read_into(&self.worker, buffer, filter.into().receive())
    }

    /// Starts an [`Endpoint::put`].
    pub fn put(
        &self,
        endpoint: &Endpoint<M>,
        key: &RemoteKey,
        offset: usize,
        bytes: &'env [u8],
    ) -> Ticket {
        self.write_from(endpoint, bytes, rma::access(endpoint.id, rma::PUT, key, offset))
    }

    /// Starts an [`Endpoint::get`].
    pub fn get(
        &self,
        endpoint: &Endpoint<M>,
        key: &RemoteKey,
        offset: usize,
        buffer: &'env mut [u8],
    ) -> Ticket {
        self.read_into(
            endpoint.worker(),
            buffer,
            rma::access(endpoint.id, Action::Get, key, offset),
        )
    }

    /// Waits for one of this scope's operations. For a receive, the result says what it got.
    pub fn wait(&self, ticket: Ticket) -> Result<Received> {
        let operation = self.operations.borrow_mut().get_mut(ticket.0).and_then(Option::take);
        Ok(operation
            .ok_or_else(|| ucs::error!(InvalidInput, "the ticket is another scope's"))?
            .wait()?)
    }
}

impl<M: Threading> Drop for Scope<'_, M> {
    fn drop(&mut self) {
        let operations = self.operations.get_mut();
        operations.iter_mut().flatten().for_each(Request::cancel);
        operations.drain(..).flatten().for_each(|operation| drop(operation.wait()));
    }
}

//! Operations in flight. Nothing here waits, so that one loop can drive both directions.

use anyhow::Result;
use std::collections::VecDeque;
use ucp::{Request, Threading};

/// Numbered operations, which start and finish in order.
pub trait Operations {
    /// Starts one, if there is room.
    fn start(&mut self, number: u64) -> Result<bool>;

    /// Finishes the oldest, if it is complete.
    fn finish(&mut self, number: u64) -> Result<bool>;
}

/// Counts the operations of one direction.
pub struct Pipeline<'a> {
    operations: Box<dyn Operations + 'a>,
    pub started: u64,
    pub finished: u64,
}

impl<'a> Pipeline<'a> {
    pub fn new(operations: impl Operations + 'a) -> Self {
        Self { operations: Box::new(operations), started: 0, finished: 0 }
    }

    /// Keeps a request in flight for each buffer. `start` hands the buffer back if it has no use
    /// for it yet, and `finish` takes it out of the request's output.
    pub fn of_requests<S: 'a, T: 'a, B: Send + 'static, M: Threading>(
        buffers: impl Iterator<Item = S>,
        start: impl FnMut(S, u64) -> Result<Attempt<Request<T, B, M>, S>> + 'a,
        finish: impl FnMut(T, u64) -> Result<S> + 'a,
    ) -> Self {
        Self::new(Window { spare: buffers.collect(), pending: VecDeque::new(), start, finish })
    }

    #[inline]
    fn start(&mut self) -> Result<bool> {
        let has_started = self.operations.start(self.started)?;
        self.started += u64::from(has_started);
        Ok(has_started)
    }

    #[inline]
    fn finish(&mut self) -> Result<bool> {
        let has_finished = self.operations.finish(self.finished)?;
        self.finished += u64::from(has_finished);
        Ok(has_finished)
    }

    /// Starts one more, in the oldest one's buffer if that is free.
    #[inline]
    pub fn send(&mut self) -> Result<bool> {
        self.finish()?;
        self.start()
    }

    /// Keeps every buffer posted, and takes one arrival.
    #[inline]
    pub fn receive(&mut self) -> Result<bool> {
        while self.start()? {}
        self.finish()
    }

    /// Whether all that were started have finished.
    pub fn is_drained(&mut self) -> Result<bool> {
        while self.finish()? {}
        Ok(self.finished == self.started)
    }
}

pub enum Attempt<R, S> {
    Started(R),
    NotYet(S),
}

struct Window<S, R, Start, Finish> {
    spare: Vec<S>,
    pending: VecDeque<R>,
    start: Start,
    finish: Finish,
}

impl<S, T, B: Send, M: Threading, Start, Finish> Operations
    for Window<S, Request<T, B, M>, Start, Finish>
where
    Start: FnMut(S, u64) -> Result<Attempt<Request<T, B, M>, S>>,
    Finish: FnMut(T, u64) -> Result<S>,
{
    fn start(&mut self, number: u64) -> Result<bool> {
        let Some(buffer) = self.spare.pop() else { return Ok(false) };
        match (self.start)(buffer, number)? {
            Attempt::Started(request) => self.pending.push_back(request),
            Attempt::NotYet(buffer) => {
                self.spare.push(buffer);
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn finish(&mut self, number: u64) -> Result<bool> {
        let Some(request) = self.pending.pop_front_if(|oldest| oldest.is_complete()) else {
            return Ok(false);
        };
        let output = request.wait().map_err(ucp::Error::from)?;
        self.spare.push((self.finish)(output, number)?);
        Ok(true)
    }
}

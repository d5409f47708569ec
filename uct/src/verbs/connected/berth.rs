//! A place for one short access, which spares it a flight and a buffer from the pool.
//!
//! One is enough: a program that waits for each access finds it vacant, and the others have latency
//! to spare.

use super::{Access, Operation};
use crate::verbs::buffers::{Buffer, RECEIVE};
use crate::{Conn, Sink};
use ucs::{Error, SpanMut};

/// No send has this id.
const VACANT: u64 = RECEIVE;

pub struct Berth {
    buffer: Buffer,
    /// The id of the request that uses the buffer. The other fields are that one's.
    request: u64,
    conn: Conn,
    token: u64,
    /// Where a get's bytes go.
    target: SpanMut<'static>,
    is_atomic: bool,
}

impl Berth {
    pub fn new(buffer: Buffer) -> Self {
        let target = SpanMut::EMPTY;
        Self { buffer, request: VACANT, conn: Conn(0), token: 0, target, is_atomic: false }
    }

    /// The buffer, unless an access is using it.
    #[inline(always)]
    pub fn vacancy(&self) -> Option<&Buffer> {
        (self.request == VACANT).then_some(&self.buffer)
    }

    #[inline(always)]
    pub fn occupy(&mut self, request: u64, conn: Conn, access: &Access) {
        (self.request, self.conn, self.token) = (request, conn, access.token);
        (self.target, self.is_atomic) = match access.operation {
            Operation::Get => (access.local, false),
            Operation::Put => (SpanMut::EMPTY, false),
            _ => (SpanMut::EMPTY, true),
        };
    }

    /// Whether the send that has this id is the access here.
    #[inline(always)]
    pub fn holds(&self, request: u64) -> bool {
        self.request == request
    }

    /// Ends the access, which has succeeded.
    #[inline(always)]
    pub fn land(&mut self, sink: &mut dyn Sink) {
        self.request = VACANT;
        let landed = self.buffer.bytes().as_span();
        landed.copy_to(self.target);
        let old_value = landed.array().filter(|_| self.is_atomic).map_or(0, u64::from_ne_bytes);
        sink.completed(self.conn, self.token, Ok(old_value));
    }

    pub fn fail(&mut self, why: Error, sink: &mut dyn Sink) {
        self.request = VACANT;
        sink.completed(self.conn, self.token, Err(why));
    }

    /// Voids the access, if it is on `conn`, whose queue pair the device has let go of.
    pub fn evict(&mut self, conn: Conn) {
        if self.conn == conn {
            self.request = VACANT;
        }
    }
}

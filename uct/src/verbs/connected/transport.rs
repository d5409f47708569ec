//! The calls of [`Transport`], each handed to the part that does it.

use super::{Connected, Exposed, Item, Operation, conn, not_open, open, pledging, posting};
use crate::pin::Pinner;
use crate::verbs::device::Rights;
use crate::{
    AtomicOp, Capabilities, Conn, Cost, Ending, Exposure, MIN_MESSAGE, Message, Put, Remote, Sent,
    Sink, Target, Transport,
};
use std::task::Poll;
use std::time::Instant;
use ucs::slab::Id;
use ucs::{Result, Span, SpanMut, bail};

impl Transport for Connected {
    fn capabilities(&self) -> Capabilities {
        let get = match self.options.is_caching {
            true => Cost { fixed: 3000.0, per_byte: 0.08 },
            false => Cost { fixed: 40_000.0, per_byte: 0.13 },
        };
        Capabilities {
            max_message: MIN_MESSAGE,
            max_divisible: MIN_MESSAGE,
            send: Cost { fixed: 1100.0, per_byte: 0.18 },
            get: Some(get),
            always_poll: false,
        }
    }

    fn contact(&self, room: usize) -> Option<Vec<u8>> {
        self.control.link.contact(room)
    }

    fn connect(&mut self, target: Target<'_>) -> Result<Conn> {
        if let Some(why) = &self.broken {
            return Err(why.clone());
        }
        let control = self.control.link.connect(target)?;
        Ok(conn(self.admit(control, None)))
    }

    #[inline]
    fn send(&mut self, conn: Conn, message: &Message<'_>) -> Sent {
        if self.send_alone(conn, message) {
            return Sent::Done;
        }
        self.enqueue(conn, message)
    }

    fn send_now(&mut self, conn: Conn, kind: u8, word: u64, payload: Span<'_>) -> bool {
        self.send_alone(conn, &Message::new(kind, word, &[], payload))
    }

    fn append(&mut self, conn: Conn, kind: u8, word: u64, payload: Span<'_>) -> bool {
        self.join_packet(conn, &Message::new(kind, word, &[], payload))
    }

    fn flush(&mut self, conn: Conn) {
        let Some((id, peer)) = open(&mut self.peers, conn) else { return };
        peer.burst.end();
        self.coalescing.end_burst();
        if peer.is_dirty {
            self.pump(id);
        }
    }

    fn close(&mut self, conn: Conn, ending: Ending) {
        if let Some(id) = self.peers.id_at(conn.0 as usize) {
            self.begin_closing(id, ending);
        }
    }

    #[inline]
    fn progress(&mut self, sink: &mut dyn Sink) -> usize {
        self.inbox.note_progress();
        self.round = self.round.wrapping_add(1);
        self.coalescing.end_burst();
        let work = if self.is_quiet { self.poll_one(sink) } else { self.poll(sink) };
        match self.control.is_due() || !self.dirty.is_empty() {
            true => work + self.do_chores(sink),
            false => work,
        }
    }

    fn service(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.memory.tidy(now, &self.services);
        self.inbox.listen_again();
        self.take_alerts();
        let finished = self.jobs.take_finished();
        let mut work =
            finished.len() + usize::from(self.control.serve(now) | self.buffers.restock());
        self.buffers.trim(now, &self.services);
        // This also delivers all that came over the queue pairs that have been halted.
        work += self.drain(sink);
        finished.into_iter().for_each(|finished| self.take_result(finished, sink));
        work += self.release_flushed(sink);
        if !self.peers.is_empty() {
            self.order_buffers();
        }
        self.wake_drain_targets();
        self.unstall();
        work += self.attend_to_control(sink) + self.tend(sink);
        if work > 0 {
            self.inbox.wake_owner();
        }
    }

    fn arm(&mut self) {
        self.inbox.arm();
        self.control.link.arm();
        self.control.hurry();
    }

    unsafe fn expose(&mut self, conn: Conn, source: Span<'static>) -> Result<Exposure> {
        let peer = self.open_peer(conn)?;
        let pin = self.memory.pin(source, Rights::Source, &self.services);
        Ok(Exposure(self.exposures.insert(Exposed { peer, pin, key: [0; _] }).0))
    }

    fn exposure_key(&mut self, _conn: Conn, exposure: Exposure) -> Poll<Result<&[u8]>> {
        let Some(Exposed { peer, pin, key }) = self.exposures.get_mut(Id(exposure.0)) else {
            return Poll::Ready(Err(not_open()));
        };
        let pledging = self.dynamic.as_ref().map(|dynamic| &dynamic.pledging);
        let paths = self.options.paths;
        pin.region().map_ok(|region| pledging::write_key(key, region, conn(*peer), pledging, paths))
    }

    fn conceal(&mut self, _conn: Conn, exposure: Exposure) {
        if let Some(exposed) = self.exposures.remove(Id(exposure.0)) {
            exposed.pin.release(&self.services);
        }
    }

    unsafe fn get(
        &mut self,
        conn: Conn,
        target: SpanMut<'static>,
        from: Remote<'_>,
        token: u64,
    ) -> Result<()> {
        match from.key.split_at_checked(pledging::REGION_KEY) {
            None | Some((_, [])) => self.access(conn, Operation::Get, target, from, token),
            Some((key, &[paths])) => {
                self.get_striped(conn, target, Remote { key, ..from }, token, paths)
            }
            Some(_) => self.get_pledged(conn, target, from, token),
        }
    }

    unsafe fn put(
        &mut self,
        conn: Conn,
        source: Span<'static>,
        to: Remote<'_>,
        token: u64,
    ) -> Result<()> {
        // SAFETY: a put only reads its span.
        let source = unsafe { SpanMut::new(source.as_ptr().cast_mut(), source.len()) };
        self.access(conn, Operation::Put, source, to, token)
    }

    fn put_now(&mut self, conn: Conn, source: Span<'_>, to: Remote<'_>, wants_report: bool) -> Put {
        let Some(far) = posting::far(to) else { return Put::Declined };
        match self.put_alone(conn, source, far, wants_report) {
            Put::Declined => self.put_otherwise(conn, source, far, wants_report),
            put => put,
        }
    }

    fn report_puts(&mut self, conn: Conn) {
        if let Ok(id) = self.open_peer(conn) {
            self.push(id, Item::Report);
            self.pump(id);
        }
    }

    fn atomic(&mut self, conn: Conn, op: AtomicOp, at: Remote<'_>, token: u64) -> Result<()> {
        let operation = match op {
            _ if !self.device.port().atomics => {
                bail!(Unsupported, "{} has no atomics", self.device.port().name)
            }
            _ if !at.address.is_multiple_of(8) => {
                bail!(InvalidInput, "the address of an atomic must be a multiple of 8")
            }
            AtomicOp::Add(addend) => Operation::Add(addend),
            AtomicOp::CompareSwap { expected, new } => Operation::CompareSwap { expected, new },
            _ => bail!(Unsupported, "an RDMA device can only add, and compare and swap"),
        };
        self.access(conn, operation, SpanMut::EMPTY, at, token)
    }
}

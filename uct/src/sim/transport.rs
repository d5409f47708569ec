//! One worker's side of a simulated fabric.

use super::Network;
use super::device::{Job, Key, PackedKey, Work};
use super::world::{Packet, Port, World};
use crate::{
    AtomicOp, Caller, Capabilities, Conn, Cost, Ending, Exposure, MIN_MESSAGE, Message, Remote,
    Sent, Services, Sink, Target, Transport,
};
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;
use ucs::{Error, Result, Span, SpanMut, bail, error, slab::Id};

pub struct Sim {
    network: Network,
    port: Id,
    fabric: u8,
    services: Arc<Services>,
    key: PackedKey,
}

fn conn_of(end: Id) -> Conn {
    Conn(end.index() as u32)
}

fn closed() -> Error {
    error!(Disconnected, "the connection is closed")
}

impl Sim {
    pub fn new(network: Network, fabric: u8, services: &Arc<Services>) -> Self {
        let port = Port { identity: services.identity, fabric, listens: true, has_way: false };
        let port = network.0.lock().ports.insert(port);
        Self { network, port, fabric, services: services.clone(), key: PackedKey::default() }
    }

    fn start(&mut self, conn: Conn, work: Work, at: Remote<'_>, token: u64) -> Result<()> {
        let mut world = self.network.0.lock();
        if !world.weather.has_device {
            bail!(Unsupported, "this network has no device");
        }
        let (mut due, key) = (world.draw_due(), Key::unpack(at.key)?);
        let jobs = &mut world.ends.at_mut(conn.0 as usize).ok_or_else(closed)?.jobs;
        if let Work::Atomic(_) = work {
            let atomics = jobs.iter().filter(|job| matches!(job.work, Work::Atomic(_)));
            due = atomics.fold(due, |due, earlier| due.max(earlier.due));
        }
        jobs.push(Job { due, token, work, key, address: at.address });
        Ok(())
    }
}

impl World {
    /// Serves one end, and returns how much it did.
    fn poll(&mut self, id: Id, sink: &mut dyn Sink) -> usize {
        let (now, conn) = (self.now, conn_of(id));
        let Some(end) = self.ends.get_mut(id) else { return 0 };
        if let Some((_, result)) = end.closed.take_if(|(due, _)| *due <= now) {
            if end.drained > 0 {
                sink.sent(conn, end.drained);
            }
            if self.ends.remove(id).is_some_and(|end| end.is_known) {
                sink.closed(conn, result);
            }
            return 1;
        }
        let (other, is_closed) = (end.other, end.closed.is_some());
        let posted = std::mem::take(&mut end.outbox);
        let jobs: Vec<_> = end.jobs.extract_if(.., |job| job.due <= now).collect();
        let mut count = posted.len() + jobs.len();
        if !posted.is_empty() {
            sink.sent(conn, posted.len());
            posted.into_iter().for_each(|packet| self.transmit(other, packet));
        }
        // Without a peer, a job is void: the report of the connection's end follows.
        for (job, far) in jobs.iter().filter(|_| !is_closed).filter_map(|job| Some((job, other?))) {
            sink.completed(conn, job.token, self.execute(far, job));
        }
        for _ in 0..self.random.usize(1..=32) {
            let Some(end) = self.ends.get_mut(id) else { break };
            let Some((_, packet)) = end.inbox.pop_front_if(|(due, _)| *due <= now) else { break };
            end.unread -= packet.weight();
            count += 1;
            match packet {
                Packet::Knock(caller) => {
                    end.is_known = true;
                    sink.accepted(conn, caller);
                    self.transmit(other, Packet::Welcome);
                }
                Packet::Welcome => sink.connected(conn),
                Packet::Message { kind, word, body, divisible: true } if !body.is_empty() => {
                    self.deliver_in_pieces(conn, kind, word, body[..].into(), sink);
                }
                Packet::Message { kind, word, body, .. } => {
                    sink.message(conn, kind, word, body[..].into());
                }
                Packet::HangUp(error) => self.hang_up(id, Ending::Abort, Err(error)),
            }
        }
        count
    }

    fn deliver_in_pieces(
        &mut self,
        conn: Conn,
        kind: u8,
        word: u64,
        mut body: Span<'_>,
        sink: &mut dyn Sink,
    ) {
        while !body.is_empty() {
            let piece = body.take(self.random.usize(1..=2 * body.len()));
            let landing = self.random.bool().then(|| sink.landing(conn, kind, word)).flatten();
            match landing.map_or(0, |landing| piece.copy_to(landing)) {
                0 => {
                    sink.message(conn, kind, word, piece);
                    body = body.skip(piece.len());
                }
                landed => {
                    sink.landed(conn, word, landed);
                    body = body.skip(landed);
                }
            }
        }
    }
}

impl Transport for Sim {
    fn capabilities(&self) -> Capabilities {
        let has_device = self.network.0.lock().weather.has_device;
        Capabilities {
            max_message: MIN_MESSAGE,
            max_divisible: 20_000,
            send: Cost { fixed: 300.0, per_byte: 0.1 },
            get: has_device.then_some(Cost { fixed: 1500.0, per_byte: 0.05 }),
            always_poll: true,
        }
    }

    fn contact(&self, room: usize) -> Option<Vec<u8>> {
        (room > 0).then(|| vec![self.fabric])
    }

    fn connect(&mut self, target: Target<'_>) -> Result<Conn> {
        if target.contact != [self.fabric] {
            bail!(Unreachable, "the peer is on another fabric");
        }
        let world = &mut *self.network.0.lock();
        let (me, them) = (self.services.identity.worker, target.identity.worker);
        let near = world.add_end(self.port, (me, them), None);
        let is_bad = self.fabric == 0 && world.happens(world.weather.bad_dial);
        let answers = |port: &Port| {
            port.listens && port.identity == target.identity && port.fabric == self.fabric
        };
        match world.ports.ids_where(answers).pop() {
            Some(_) if world.barred == Some(self.fabric) => {}
            Some(port) if !is_bad => {
                let far = Some(world.add_end(port, (them, me), Some(near)));
                world.ends.get_mut(near).into_iter().for_each(|end| end.other = far);
                world.transmit(far, Packet::Knock(Caller { worker: me, pairing: target.pairing }));
            }
            _ if is_bad && world.happens(0.25) => {}
            _ => world.transmit(Some(near), Packet::HangUp(error!(Unreachable, "nobody answers"))),
        }
        Ok(conn_of(near))
    }

    /// It copies all the same, but the protocols take their steps for it.
    fn prefers_zero_copy(&mut self, _conn: Conn, _len: usize) -> bool {
        self.network.0.lock().happens(0.5)
    }

    fn send(&mut self, conn: Conn, message: &Message<'_>) -> Sent {
        let capabilities = self.capabilities();
        let Message { kind, word, header, payload, divisible, .. } = *message;
        let most = if divisible { capabilities.max_divisible } else { capabilities.max_message };
        assert!(message.body_len() <= most && header.len() <= crate::MAX_HEADER && kind < 128);
        let world = &mut *self.network.0.lock();
        let has_way = world.ports.get(self.port).is_some_and(|port| port.has_way);
        let is_posted = world.happens(world.weather.posting);
        let end = world.ends.at_mut(conn.0 as usize).filter(|end| end.port == self.port);
        let end = end.expect("a send on a connection that has been reported closed");
        if !has_way && end.jobs.iter().any(|job| matches!(job.work, Work::Put(_))) {
            return Sent::Retry;
        }
        let (other, is_posted) = (end.other, is_posted || !end.outbox.is_empty());
        let far = other.and_then(|other| world.ends.get_mut(other));
        let Some(far) = far.filter(|far| has_way || far.unread < world.weather.window) else {
            // Nothing more will arrive, so a worker that is ending need not wait to hear so.
            return if has_way { Sent::Done } else { Sent::Retry };
        };
        let mut body = header.to_vec();
        payload.append_to(&mut body);
        let packet = Packet::Message { kind, word, body, divisible };
        far.unread += packet.weight();
        match world.ends.at_mut(conn.0 as usize).filter(|_| is_posted) {
            Some(end) => end.outbox.push_back(packet),
            None => world.transmit(other, packet),
        }
        if is_posted { Sent::Posted } else { Sent::Done }
    }

    fn close(&mut self, conn: Conn, ending: Ending) {
        let mut world = self.network.0.lock();
        let id = world.ends.id_at(conn.0 as usize);
        let id = id.filter(|&id| world.ends.get(id).is_some_and(|end| end.port == self.port));
        world.hang_up(id.expect("a close of a connection that has been reported"), ending, Ok(()));
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> usize {
        let mut world = self.network.0.lock();
        world.now += 1;
        let mut ends = world.ends.ids_where(|end| end.port == self.port);
        world.random.shuffle(&mut ends);
        let count: usize = ends.iter().map(|&id| world.poll(id, sink)).sum();
        // Waiting is work for a worker that is ending, as it would otherwise sleep in real time.
        let has_way = world.ports.get(self.port).is_some_and(|port| port.has_way);
        count + usize::from(has_way && !ends.is_empty())
    }

    fn service(&mut self, _: Instant, _: &mut dyn Sink) {}

    /// Time passes only by polling, so there is no sleeping through it.
    fn arm(&mut self) {
        self.services.service_soon();
    }

    unsafe fn expose(&mut self, conn: Conn, source: Span<'static>) -> Result<Exposure> {
        let mut world = self.network.0.lock();
        if !world.weather.has_device {
            bail!(Unsupported, "this network has no device");
        }
        let ready = world.draw_due();
        let end = world.ends.at_mut(conn.0 as usize).ok_or_else(closed)?;
        Ok(Exposure(end.exposed.insert((source, ready)).0))
    }

    fn exposure_key(&mut self, conn: Conn, exposure: Exposure) -> Poll<Result<&[u8]>> {
        let world = &mut *self.network.0.lock();
        let end = world.ends.at_mut(conn.0 as usize).ok_or_else(closed)?;
        if end.exposed.get(Id(exposure.0)).ok_or_else(closed)?.1 > world.now {
            return Poll::Pending;
        }
        self.key = Key::Exposure(Id(exposure.0)).pack();
        Poll::Ready(Ok(&self.key))
    }

    fn conceal(&mut self, conn: Conn, exposure: Exposure) {
        if let Some(end) = self.network.0.lock().ends.at_mut(conn.0 as usize) {
            end.exposed.remove(Id(exposure.0));
        }
    }

    unsafe fn get(
        &mut self,
        conn: Conn,
        target: SpanMut<'static>,
        from: Remote<'_>,
        token: u64,
    ) -> Result<()> {
        self.start(conn, Work::Get(target), from, token)
    }

    unsafe fn put(
        &mut self,
        conn: Conn,
        source: Span<'static>,
        to: Remote<'_>,
        token: u64,
    ) -> Result<()> {
        self.start(conn, Work::Put(source), to, token)
    }

    fn atomic(&mut self, conn: Conn, op: AtomicOp, at: Remote<'_>, token: u64) -> Result<()> {
        if !matches!(op, AtomicOp::Add(_) | AtomicOp::CompareSwap { .. }) {
            bail!(Unsupported, "the device only adds, and compares and swaps");
        }
        self.start(conn, Work::Atomic(op), at, token)
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        let mut world = self.network.0.lock();
        world.ports.remove(self.port);
        for id in world.ends.ids_where(|end| end.port == self.port) {
            world.hang_up(id, Ending::Abort, Ok(()));
            world.ends.remove(id);
        }
    }
}

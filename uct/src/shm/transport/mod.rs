//! A worker's shared-memory connections: making them, polling them and ending them.

mod patrol;

use super::channel::{Channel, Parts};
use super::costs::{self, ATTACHING};
use super::mapped::{self, Mapped};
use super::ring_sizes::RingSizes;
use super::shared_copy::Key;
use super::wakeups::Wakeups;
use super::{Config, LineSent, Sighting, places, ring};
use crate::handshake::{Answer, Call, Event, Knock, Lobby};
use crate::{
    Arrival, Attachment, Caller, Capabilities, Conn, Ending, Exposure, Message, Remote, Sent,
    Services, Sink, Target, Transport, Witness,
};
use patrol::make_busy;
use rustix::event::PollFlags;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};
use ucs::poller::{Interest, Poller, wait_for};
use ucs::segment::{self, Segment};
use ucs::settings::RingSize;
use ucs::slab::{Id, Slab};
use ucs::{Error, ErrorKind, Result, Span, SpanMut, bail, error, fork::Fd, log, seldom};

/// Linux's host-wide barrier can pass a processor by, as after a thread has exited there. So the
/// rings get a second look, when any store that it should have waited for has long arrived.
const SECOND_LOOK: Duration = Duration::from_millis(1);

enum Connection {
    Dialling,
    /// Welcomed. The caller may yet fail to map the rings, and what was sent on them would be lost.
    Unconfirmed(Channel, Caller),
    Open(Channel),
    /// Waiting to be reported, and for the peer to finish a chunk that it is writing.
    Ending(Option<Channel>, Result<()>),
}

impl Connection {
    fn is_call_from(&self, worker: u64) -> bool {
        matches!(self, Self::Unconfirmed(_, caller) if caller.worker == worker)
    }
}

/// A worker's end of shared memory.
pub struct Shm {
    connections: Slab<Connection>,
    /// The rings that every progress polls.
    busy: Vec<Conn>,
    /// Any thread may reach it through [`Config::unmaps`].
    doorbell: Arc<Segment>,
    polls: u32,
    most_busy: usize,
    next_patrolled: usize,
    /// Those whose writers may have missed their turning quiet.
    lately_quiet: Vec<Conn>,
    /// Each with when it began to.
    ending: Vec<(Conn, Instant)>,
    config: Config,
    allowance: ring::Allowance,
    services: Arc<Services>,
    lobby: Lobby,
    hangups: Poller,
    wakeups: Poller,
    outgoing_wakeups: Arc<Wakeups>,
    doorbell_file: Arc<Fd>,
    heavy_barrier_works: bool,
    second_look: Option<Instant>,
    key: [u8; Key::LEN],
    _socket_file: Option<places::SocketFile>,
}

#[inline(always)]
fn open_channel(connections: &mut Slab<Connection>, conn: Conn) -> Option<&mut Channel> {
    match connections.at_mut(conn.0 as usize)? {
        Connection::Open(channel) => Some(channel),
        _ => None,
    }
}

fn open_channels(connections: &mut Slab<Connection>) -> impl Iterator<Item = (Conn, &mut Channel)> {
    connections.iter_mut().filter_map(|(id, connection)| match connection {
        Connection::Open(channel) => Some((Conn(id.index() as u32), channel)),
        _ => None,
    })
}

impl Shm {
    /// Sends a message of one cache line on an open connection, if room is known of. It calls
    /// nothing, and leaves waking the peer to [`Shm::rouse`].
    #[inline(always)]
    pub fn send_line(&mut self, conn: Conn, kind: u8, word: u64, payload: Span<'_>) -> LineSent {
        let Some(channel) = open_channel(&mut self.connections, conn) else { return LineSent::No };
        channel.send_line(kind, word, payload)
    }

    /// Follows [`LineSent::Unnoticed`].
    pub fn rouse(&mut self, conn: Conn) {
        open_channel(&mut self.connections, conn).inspect(|channel| channel.rouse_peer());
    }

    /// Stands in for a progress that follows an empty one. It stops at the first message, and
    /// shows that to `deliver` if it is of [`Sighting::LONGEST`] bytes at most.
    #[inline(always)]
    pub fn watch(&mut self, deliver: impl FnOnce(Conn, Arrival<'_>)) -> Sighting {
        let poll = self.polls.wrapping_add(1);
        if self.must_patrol(poll) {
            seldom();
            return Sighting::Much;
        }
        self.polls = poll;
        for &conn in &self.busy {
            let Some(channel) = open_channel(&mut self.connections, conn) else { continue };
            if let Some(header) = channel.reader.peek() {
                let is_taken = channel.take_short(
                    (poll, header),
                    #[inline(always)]
                    |arrival| deliver(conn, arrival),
                );
                return if is_taken { Sighting::Done } else { Sighting::Much };
            } else if !channel.idle() {
                return Sighting::Much;
            }
        }
        Sighting::Nothing
    }

    pub(super) fn new(config: Config, services: &Arc<Services>) -> Result<Self> {
        let me = services.identity;
        let (listeners, socket_file) = places::listen(me.worker, config.directory.as_deref())?;
        let (hangups, wakeups) = (Poller::new()?, Poller::new()?);
        services.control.add(&hangups, 0, Interest::IN)?;
        services.data.add(&wakeups, 0, Interest::IN)?;
        let doorbell_file = segment::create(ring::LINE)?;
        let doorbell = Arc::new(Segment::map(&doorbell_file)?);
        config.unmaps.publish_in(&doorbell);
        Ok(Self {
            connections: Slab::default(),
            busy: Vec::new(),
            doorbell,
            polls: 0,
            most_busy: patrol::MOST_BUSY,
            next_patrolled: 0,
            lately_quiet: Vec::new(),
            ending: Vec::new(),
            heavy_barrier_works: config.light_barrier,
            second_look: None,
            config,
            allowance: ring::Allowance::default(),
            services: services.clone(),
            lobby: Lobby::new(services, me.worker, me.key, listeners)?,
            hangups,
            wakeups,
            outgoing_wakeups: Wakeups::new(services),
            doorbell_file: Arc::new(doorbell_file),
            key: [0; _],
            _socket_file: socket_file,
        })
    }

    fn admit(&mut self, conn: Conn, knock: Knock) -> Result<()> {
        let [peer_doorbell] = &knock.files[..] else { bail!(Protocol, "it passed no doorbell") };
        let open = self.connections.iter().filter(|(_, it)| matches!(it, Connection::Open(_)));
        let RingSizes { first, full, .. } = self.config.ring_sizes.among(open.count() + 1);
        let file = segment::create(mapped::segment_size(full))?;
        let [outbound, inbound] = Mapped::growing_pair(Segment::map(&file)?, first)?;
        let peer_doorbell = Segment::map(peer_doorbell)?;
        self.prepare(&inbound);
        let terms = [conn.0 as u8, first.ilog2() as u8];
        knock.admit(&terms, &[file.as_fd(), self.doorbell_file.as_fd()])?;
        let (socket, peer_conn) = (knock.socket, knock.client_id);
        let parts = Parts { socket, outbound, inbound, peer_doorbell, peer_conn, leads: true };
        let channel = self.channel(parts)?;
        self.hangups.add(&channel.socket, conn.0.into(), Interest::IN)?;
        self.set(conn, Connection::Unconfirmed(channel, knock.caller));
        Ok(())
    }

    fn enter(&mut self, conn: Conn, Answer { socket, body, files }: Answer) -> Result<()> {
        let [file, peer_doorbell] = &files[..] else { bail!(Protocol, "the peer passed no rings") };
        let (peer_conn, first) = (body[0].into(), 1usize.unbounded_shl(body[1].into()));
        let [inbound, outbound] = Mapped::growing_pair(Segment::map(file)?, first)?;
        let peer_doorbell = Segment::map(peer_doorbell)?;
        self.prepare(&inbound);
        let parts = Parts { socket, outbound, inbound, peer_doorbell, peer_conn, leads: false };
        self.open(conn, self.channel(parts)?)?;
        open_channel(&mut self.connections, conn).inspect(|channel| channel.wake_peer());
        Ok(())
    }

    /// Comes before the peer can write. A heavy barrier that is refused takes milliseconds.
    fn prepare(&self, inbound: &Mapped) {
        if !self.heavy_barrier_works {
            ring::demand_fences(inbound);
        }
    }

    fn channel(&self, parts: Parts) -> Result<Channel> {
        Channel::new(
            parts,
            &self.config,
            self.outgoing_wakeups.clone(),
            ring::Growth::within(&self.allowance),
        )
    }

    /// Takes the caller's first byte, or its hang-up.
    fn confirm(&mut self, conn: Conn, channel: Channel) -> Result<()> {
        self.hangups.remove(&channel.socket);
        if !channel.discard_wakeups() {
            bail!(Disconnected, "it hung up");
        }
        self.open(conn, channel)
    }

    fn open(&mut self, conn: Conn, channel: Channel) -> Result<()> {
        self.hangups.add(&channel.socket, conn.0.into(), Interest::RDHUP)?;
        self.wakeups.add(&channel.socket, conn.0.into(), Interest::IN)?;
        self.set(conn, Connection::Open(channel));
        self.busy.push(conn);
        Ok(())
    }

    fn set(&mut self, conn: Conn, state: Connection) {
        if let Some(connection) = self.connections.at_mut(conn.0 as usize) {
            *connection = state;
        }
    }

    fn drop_caller(&mut self, conn: Conn, why: &Error) {
        // A caller hangs up when a crossing call has won.
        if why.kind() != ErrorKind::Disconnected {
            log!(Warn, "cannot share memory with a peer: {why}");
        }
        self.connections.remove_at(conn.0 as usize);
    }

    fn reserve(&mut self) -> Conn {
        Conn(self.connections.insert(Connection::Dialling).index() as u32)
    }

    fn greet(&mut self, event: Event, sink: &mut dyn Sink) {
        match event {
            Event::Knock(knock) => {
                let conn = self.reserve();
                self.admit(conn, knock).unwrap_or_else(|why| self.drop_caller(conn, &why));
            }
            Event::Dialled(token, answer) => {
                let conn = Conn(token as u32);
                match answer.and_then(|answer| self.enter(conn, answer)) {
                    Ok(()) => sink.connected(conn),
                    Err(error) => self.end(conn, Err(error)),
                }
            }
        }
    }

    fn on_socket(&mut self, conn: Conn, sink: &mut dyn Sink) {
        let Some(connection) = self.connections.at_mut(conn.0 as usize) else { return };
        match std::mem::replace(connection, Connection::Dialling) {
            Connection::Unconfirmed(channel, caller) => match self.confirm(conn, channel) {
                Ok(()) => sink.accepted(conn, caller),
                Err(why) => self.drop_caller(conn, &why),
            },
            other => {
                *connection = other;
                self.hung_up(conn, sink);
            }
        }
    }

    /// A peer that our dial did not reach may have called, sent and gone. That must be heard first.
    fn hear_confirmations(&mut self, sink: &mut dyn Sink) {
        let is_ready = |connection: &Connection| {
            matches!(connection, Connection::Unconfirmed(channel, _)
                if wait_for(&channel.socket, PollFlags::IN, Some(Duration::ZERO)))
        };
        for id in self.connections.ids_where(is_ready) {
            self.on_socket(Conn(id.index() as u32), sink);
        }
    }

    fn hung_up(&mut self, conn: Conn, sink: &mut dyn Sink) {
        if let Some(channel) = open_channel(&mut self.connections, conn) {
            // A ring holds no more records than this, whatever its writer does now.
            let mut allowance = RingSize::RANGE.end() / ring::LINE;
            while let Ok(count @ 1..) = channel.deliver(allowance, conn, sink)
                && allowance > count
            {
                allowance -= count;
            }
            self.end(conn, Err(error!(Disconnected, "the peer has closed or exited")));
        }
    }

    #[cold]
    fn end(&mut self, conn: Conn, result: Result<()>) {
        let Some(connection) = self.connections.at_mut(conn.0 as usize) else { return };
        *connection = match std::mem::replace(connection, Connection::Dialling) {
            Connection::Dialling => {
                self.lobby.hang_up(conn.0.into());
                Connection::Ending(None, result)
            }
            Connection::Open(mut channel) => {
                channel.shut();
                self.hangups.remove(&channel.socket);
                self.wakeups.remove(&channel.socket);
                self.busy.retain(|&other| other != conn);
                Connection::Ending(Some(channel), result)
            }
            ending => return *connection = ending,
        };
        self.ending.push((conn, Instant::now()));
    }

    #[cold]
    fn report_ended(&mut self, sink: &mut dyn Sink) -> usize {
        let is_failed_dial = |(conn, _): &(Conn, _)| {
            matches!(
                self.connections.at_mut(conn.0 as usize),
                Some(Connection::Ending(None, Err(_)))
            )
        };
        if self.ending.iter().any(is_failed_dial) {
            self.hear_confirmations(sink);
        }
        let before = self.ending.len();
        self.ending.retain(|&(conn, since)| {
            if let Some(Connection::Ending(Some(channel), _)) =
                self.connections.at_mut(conn.0 as usize)
                && !channel.shut()
            {
                self.services.service_with_backoff(since);
                return true;
            }
            if let Some(Connection::Ending(_, result)) = self.connections.remove_at(conn.0 as usize)
            {
                sink.closed(conn, result);
            }
            false
        });
        before - self.ending.len()
    }

    /// Takes the [`SECOND_LOOK`]. It reports even a record that is no message, since nothing else
    /// may be left to wake a sleeper for that.
    fn look_again(&mut self, sink: &mut dyn Sink) {
        self.find_news(!0);
        // Padding up to a hole and to the ring's end may each take a poll.
        for conn in self.busy.repeat(3) {
            let Some(channel) = open_channel(&mut self.connections, conn) else { continue };
            match channel.poll(self.polls, conn, sink) {
                Ok(0) => {}
                Ok(_) => sink.advanced(conn),
                Err(ring::Corrupt) => _ = self.end_damaged(conn),
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn end_damaged(&mut self, conn: Conn) -> usize {
        self.end(conn, Err(error!(Protocol, "the peer has damaged its ring")));
        1
    }
}

impl Transport for Shm {
    fn capabilities(&self) -> Capabilities {
        // The listener chooses the size of the rings, so a message must fit the smallest.
        let max_message = ring::max_body(*RingSize::RANGE.start());
        Capabilities {
            max_message,
            max_divisible: max_message,
            send: costs::sending(),
            get: self.config.attaches.then(|| ATTACHING.get),
            always_poll: false,
        }
    }

    fn contact(&self, _room: usize) -> Option<Vec<u8>> {
        Some(Vec::new())
    }

    fn connect(&mut self, target: Target<'_>) -> Result<Conn> {
        let me = self.services.identity;
        if !me.may_share_host(target.identity) {
            bail!(Unreachable, "the peer is on another host");
        }
        let places = places::of(target.identity.worker, self.config.directory.as_deref())?;
        let conn = self.reserve();
        let call = Call {
            places,
            from: None,
            worker: target.identity.worker,
            key: target.identity.key,
            caller: Caller { worker: me.worker, pairing: target.pairing },
            client_id: conn.0.into(),
            file: Some(self.doorbell_file.clone()),
        };
        if let Err(error) = self.lobby.dial(conn.0.into(), call) {
            if !self.connections.iter().any(|(_, it)| it.is_call_from(target.identity.worker)) {
                self.connections.remove_at(conn.0 as usize);
                return Err(error);
            }
            self.end(conn, Err(error));
            self.services.service_soon();
        }
        Ok(conn)
    }

    fn send(&mut self, conn: Conn, message: &Message<'_>) -> Sent {
        let Some(channel) = open_channel(&mut self.connections, conn) else { return Sent::Retry };
        if channel.send(message) { Sent::Done } else { Sent::Retry }
    }

    #[inline(always)]
    fn send_now(&mut self, conn: Conn, kind: u8, word: u64, payload: Span<'_>) -> bool {
        let Some(channel) = open_channel(&mut self.connections, conn) else { return false };
        channel.send(&Message::new(kind, word, &[], payload))
    }

    /// What was sent is in the peer's mapping already, so there is nothing to drain.
    fn close(&mut self, conn: Conn, _: Ending) {
        self.end(conn, Ok(()));
    }

    #[inline(always)]
    fn progress(&mut self, sink: &mut dyn Sink) -> usize {
        self.polls = self.polls.wrapping_add(1);
        let mut count = 0;
        if self.must_patrol(self.polls) {
            seldom();
            count = self.patrol(sink);
        }
        for &conn in &self.busy {
            if let Some(channel) = open_channel(&mut self.connections, conn) {
                match channel.poll(self.polls, conn, sink) {
                    Ok(done) => count += done,
                    Err(ring::Corrupt) => return self.end_damaged(conn),
                }
            }
        }
        count
    }

    fn service(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.lobby.service(now).into_iter().for_each(|event| self.greet(event, sink));
        self.hangups.ready::<8>().for_each(|token| self.on_socket(Conn(token as u32), sink));
        if self.second_look.take_if(|due| *due <= now).is_some() {
            self.look_again(sink);
        }
        self.second_look.into_iter().for_each(|due| self.services.service_by(due));
        self.outgoing_wakeups.retry();
        self.report_ended(sink);
    }

    fn arm(&mut self) {
        for token in self.wakeups.ready::<64>() {
            open_channel(&mut self.connections, Conn(token as u32))
                .inspect(|one| _ = one.discard_wakeups());
        }
        let announce =
            |(_, one): (_, &mut Channel)| one.reader.announce_sleep(self.heavy_barrier_works);
        if let Some(barrier) = open_channels(&mut self.connections).map(announce).max() {
            self.heavy_barrier_works &= barrier.issue();
            if barrier == ring::Barrier::Heavy {
                self.services.service_by(*self.second_look.insert(Instant::now() + SECOND_LOOK));
            }
        }
        self.find_news(!0);
    }

    unsafe fn expose(&mut self, conn: Conn, source: Span<'static>) -> Result<Exposure> {
        let channel = open_channel(&mut self.connections, conn).ok_or_else(closed)?;
        Ok(Exposure(channel.copies.helper.exposed.insert(source).0))
    }

    fn exposure_key(&mut self, conn: Conn, exposure: Exposure) -> Poll<Result<&[u8]>> {
        let channel = open_channel(&mut self.connections, conn).ok_or_else(closed)?;
        self.key = channel.key(Id(exposure.0)).to_bytes();
        Poll::Ready(Ok(&self.key))
    }

    fn conceal(&mut self, conn: Conn, exposure: Exposure) {
        if let Some(channel) = open_channel(&mut self.connections, conn) {
            channel.copies.helper.exposed.remove(Id(exposure.0));
        }
    }

    unsafe fn get(
        &mut self,
        conn: Conn,
        target: SpanMut<'static>,
        from: Remote<'_>,
        token: u64,
    ) -> Result<()> {
        let channel = open_channel(&mut self.connections, conn).ok_or_else(closed)?;
        make_busy(&mut self.busy, conn, channel);
        channel.start_get(target, from, token)
    }

    fn get_now(
        &mut self,
        conn: Conn,
        target: SpanMut<'_>,
        from: (u64, Witness),
        token: u64,
    ) -> bool {
        self.config.attaches
            && ATTACHING.get_now.contains(&target.len())
            && open_channel(&mut self.connections, conn).is_some_and(|channel| {
                make_busy(&mut self.busy, conn, channel);
                channel.get_now(target, from, token)
            })
    }

    fn attachment(&mut self, conn: Conn) -> Option<&mut dyn Attachment> {
        let channel = open_channel(&mut self.connections, conn)?;
        channel.can_attach().then_some(channel)
    }

    fn has_been_put_to(&mut self) -> bool {
        open_channels(&mut self.connections).fold(false, |any, (_, it)| any | it.has_been_put_to())
    }
}

fn closed() -> Error {
    error!(Disconnected, "the connection is closed")
}

//! One established connection: two rings, the socket, and the large copies between them.

use super::mapped::Mapped;
use super::process::Process;
use super::ring::{ASLEEP, Corrupt, Memory, QUIET, Reader, Writer, control};
use super::shared_copy::{Helper, Invitation, Pull, Puller};
use crate::{Arrival, Conn, Message, Remote, Sink};
use rustix::net::{self, RecvFlags, SendFlags};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use ucs::{Result, Span, SpanMut, bail, fork::Fd, log, segment::Segment};
use zerocopy::{FromBytes, IntoBytes};

const INVITATION: u8 = 128;
/// A poll takes no more once it has this many records, so that no ring starves the others, and
/// callbacks run while the writer is still at work.
const BATCH: usize = 16;

pub struct Channel {
    writer: Writer<Mapped>,
    pub reader: Reader<Mapped>,
    /// The number of the last poll that found work.
    pub heard_at: u32,
    /// Whether `copies` has work.
    copying: bool,
    pub copies: Box<Copies>,
    pub socket: Fd,
    peer_doorbell: Segment,
    doorbell_bit: u64,
}

#[derive(Default)]
pub struct Copies {
    /// Probed on first use.
    process: Option<Result<Process>>,
    puller: Puller,
    pub helper: Helper,
    ended: Vec<(u64, Result<u64>)>,
}

/// What a connection is made of.
pub struct Parts {
    pub socket: Fd,
    pub outbound: Mapped,
    pub inbound: Mapped,
    pub peer_doorbell: Segment,
    /// The peer's number for this connection.
    pub peer_conn: u64,
}

pub fn doorbell_bit(conn: u64) -> u64 {
    1 << (conn % 64)
}

impl Channel {
    pub fn new(parts: Parts, light_barrier: bool) -> Result<Self> {
        let Parts { socket, outbound, inbound, peer_doorbell, peer_conn } = parts;
        if peer_doorbell.words().is_empty() {
            bail!(Protocol, "the peer's doorbell is empty");
        }
        let cookie = outbound.word(control::COOKIE);
        cookie.store(ucs::random()?, Relaxed);
        outbound.store(control::COOKIE_ADDRESS, cookie.as_ptr() as u64, Relaxed);
        Ok(Self {
            writer: Writer::new(outbound, light_barrier),
            reader: Reader::new(inbound),
            heard_at: 0,
            copying: false,
            copies: Box::default(),
            socket,
            peer_doorbell,
            doorbell_bit: doorbell_bit(peer_conn),
        })
    }

    #[inline(always)]
    pub fn send(&mut self, message: &Message<'_>) -> bool {
        let written = self.writer.write(message);
        if written {
            self.tell_peer();
        }
        written
    }

    #[inline(always)]
    pub fn send_now(&mut self, kind: u8, word: u64, body: Span<'_>) -> bool {
        if !self.writer.write_line(kind, word, body) {
            return self.send_lines(kind, word, body);
        }
        self.tell_peer();
        true
    }

    #[inline(never)]
    fn send_lines(&mut self, kind: u8, word: u64, body: Span<'_>) -> bool {
        self.send(&Message::new(kind, word, &[], body))
    }

    /// Follows anything that the peer may be waiting for: a record, room, or a written chunk.
    #[inline(always)]
    fn tell_peer(&self) {
        if self.writer.may_need_attention() {
            self.rouse_peer();
        }
    }

    #[cold]
    #[inline(never)]
    fn rouse_peer(&self) {
        let (attention, doorbell) = (self.writer.attention(), &self.peer_doorbell.words()[0]);
        if attention & QUIET != 0 {
            doorbell.fetch_or(self.doorbell_bit, Release);
        }
        if attention & ASLEEP != 0 {
            // If the socket is full the peer is woken already; if it is broken we will hear.
            let _ = net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
        }
    }

    pub fn discard_wakeups(&self) {
        let _ = net::recv(&self.socket, &mut [0; 64], RecvFlags::empty());
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.reader.watch_second_line();
        self.reader.has_record() || self.copying
    }

    /// Delivers some records and copies a chunk, in poll number `poll`. Returns how much it did.
    ///
    /// A ring that the last poll found empty gives one record. In a ping-pong there is no second,
    /// and looking for it would hold the answer up for a cache miss.
    #[inline(always)]
    pub fn poll(&mut self, poll: u32, conn: Conn, sink: &mut dyn Sink) -> Result<usize, Corrupt> {
        let is_streaming = poll.wrapping_sub(std::mem::replace(&mut self.heard_at, poll)) == 1;
        if !is_streaming {
            if !self.reader.has_room_to_release()
                && let Some((Arrival { kind, word, body }, size)) = self.reader.read_small()
            {
                sink.message(conn, kind, word, body);
                // Any sooner, and a nearby reader would take the line back before it is written.
                self.writer.expect_answer(size);
                return Ok(1);
            }
            self.writer.expect_answer(0);
        }
        let count = self.deliver(if is_streaming { BATCH } else { 1 }, conn, sink)?;
        Ok(if self.copying { count + self.copy(conn, sink) } else { count })
    }

    /// Delivers records until it has `enough`, or room to give back.
    #[inline(never)]
    pub fn deliver(
        &mut self,
        enough: usize,
        conn: Conn,
        sink: &mut dyn Sink,
    ) -> Result<usize, Corrupt> {
        let mut count = 0;
        while count < enough && self.reader.has_record() {
            count += match self.reader.read_run(|lines| sink.messages(conn, lines)) {
                0 => self.deliver_any(conn, sink)?.into(),
                run => run,
            };
            if self.reader.has_room_to_release() {
                break;
            }
        }
        if self.reader.release_room() {
            self.tell_peer();
        }
        Ok(count)
    }

    fn deliver_any(&mut self, conn: Conn, sink: &mut dyn Sink) -> Result<bool, Corrupt> {
        self.reader.read(|kind, word, body| match kind {
            INVITATION => {
                self.copies.invited(body);
                self.copying = true;
            }
            _ => sink.message(conn, kind, word, body),
        })
    }

    pub fn start_get(
        &mut self,
        target: SpanMut<'static>,
        from: Remote<'_>,
        token: u64,
    ) -> Result<()> {
        probed(&mut self.copies.process, &self.socket, &self.reader.memory)?;
        let exposure = from.key.try_into().map_or(0, u64::from_le_bytes);
        let offset = from.address.wrapping_sub(from.base);
        self.copies.puller.push(Pull::new(token, target, from.address, exposure, offset));
        self.copying = true;
        self.invite();
        Ok(())
    }

    fn invite(&mut self) {
        let mut invited = false;
        self.copies.puller.invite(&self.reader.memory, |invitation| {
            let sent =
                self.writer.write(&Message::new(INVITATION, 0, invitation.as_bytes(), Span::EMPTY));
            invited |= sent;
            sent
        });
        if invited {
            self.tell_peer();
        }
    }

    #[inline(never)]
    fn copy(&mut self, conn: Conn, sink: &mut dyn Sink) -> usize {
        let Copies { process, puller, helper, ended } = &mut *self.copies;
        let (inbound, socket) = (&self.reader.memory, &self.socket);
        let Ok(peer) = probed(process, socket, inbound) else {
            helper.decline_all();
            self.copying = false;
            return 0;
        };
        let write = |chunk: Span<'_>, to| peer.is_alive(socket) && peer.write(chunk, to).is_ok();
        let wrote = helper.write_chunk(&self.writer.memory, write);
        let read = puller.read_chunk(inbound, peer);
        puller.collect(inbound, ended);
        self.copying = !puller.is_idle() || !helper.is_idle();
        let count = usize::from(wrote) + usize::from(read) + ended.len();
        if !ended.is_empty() {
            // A sender that has closed may have reused its buffer while we read it.
            fence(SeqCst);
            let intact = inbound.load(control::CLOSED, Relaxed) == 0 && peer.is_alive(socket);
            let ended = ended.drain(..).filter(|_| intact);
            ended.for_each(|(token, result)| sink.completed(conn, token, result));
            self.invite();
        }
        if wrote {
            self.tell_peer();
        }
        count
    }

    /// Tells the peer that our buffers are void. Returns whether it has stopped writing to us.
    pub fn shut(&mut self) -> bool {
        self.writer.memory.store(control::CLOSED, 1, Relaxed);
        fence(SeqCst);
        let exited = matches!(&self.copies.process, Some(Ok(peer)) if !peer.is_alive(&self.socket));
        self.copies.puller.abandon(&self.reader.memory) || exited
    }
}

impl Copies {
    #[cold]
    fn invited(&mut self, body: Span<'_>) {
        let bytes = body.array::<{ size_of::<Invitation>() }>();
        if let Some(invitation) = bytes.and_then(|bytes| Invitation::read_from_bytes(&bytes).ok()) {
            self.helper.accept(invitation);
        }
    }
}

fn probed<'a>(
    process: &'a mut Option<Result<Process>>,
    socket: &Fd,
    inbound: &Mapped,
) -> Result<&'a Process> {
    let probe = || {
        Process::probe(socket, inbound)
            .inspect_err(|why| log!(Debug, "no cross-memory attach to this peer: {why}"))
    };
    process.get_or_insert_with(probe).as_ref().map_err(Clone::clone)
}

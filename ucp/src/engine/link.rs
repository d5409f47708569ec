//! The state of an endpoint that is in use: its lane, its queues and what it waits for.

use super::active::ActiveMessage;
use super::budget::{self, Account};
use super::buffer::Buffer;
use super::closing::Closing;
use super::credit::Hold;
use super::errands::Task;
use super::fairness::Fairness;
use super::hub::{Hub, Outcome, Route, Waiter};
use super::ordering::Ordering;
use super::passed_flushes::{Culprit, Marks};
use super::pieces::Pieces;
use super::reliance::Reliance;
use super::rendezvous::{Offered, Transfer};
use super::rma::Access;
use super::send::Outgoing;
use super::stream::Stream;
use super::wire::{self, kind};
use super::wireup::Wireup;
use crate::memory::atomic;
use std::collections::VecDeque;
use ucs::slab::{Id, Slab};
use ucs::{Error, Result, SpanMut};
use uct::Conn;

/// An entry of the ordered lane.
pub enum Op {
    Notice(u8),
    Send(Outgoing),
    Access(Access),
    /// Keeps the short paths behind replies and pushes that wait for room.
    Answers,
    Fence,
    Flush(Waiter),
    PassedFlush(Waiter, Box<Marks>),
    Close(Waiter),
}

impl Op {
    pub fn waiter(&self) -> Waiter {
        match self {
            Self::Notice(_) | Self::Answers | Self::Fence => Waiter::Nobody,
            Self::Send(send) => send.waiter,
            Self::Access(access) => access.waiter,
            Self::Flush(waiter) | Self::PassedFlush(waiter, _) | Self::Close(waiter) => *waiter,
        }
    }
}

/// An answer or a notice. These pass the ordered lane, which may be waiting for the peer's.
pub struct Reply {
    pub kind: u8,
    pub word: u64,
    pub words: ([u64; 2], usize),
    pub text: Vec<u8>,
}

impl Reply {
    pub fn new(kind: u8, word: u64, body: &[u64]) -> Self {
        let mut words = [0; 2];
        words.iter_mut().zip(body).for_each(|(to, from)| *to = from.to_le());
        Self { kind, word, words: (words, body.len()), text: Vec::new() }
    }
}

/// Bytes that the peer has asked for.
pub struct Push {
    /// The peer's id for them.
    pub id: u64,
    pub source: Source,
    pub sent: usize,
    pub len: usize,
    /// All but the last byte go uncopied, and that one only when the peer has the rest. So if the
    /// send is given up and its buffer reused, the receive cannot complete.
    pub zero_copy: bool,
}

impl Push {
    pub fn waiter(&self) -> Waiter {
        match self.source {
            Source::Message(_, waiter) => waiter,
            Source::Region { .. } => Waiter::Nobody,
        }
    }

    /// Whether it waits for a piece to be packed.
    pub fn is_starved(&self) -> bool {
        self.pieces().is_some_and(Pieces::are_spent)
    }

    pub fn pieces(&self) -> Option<&Pieces> {
        let Source::Message(buffer, _) = &self.source else { return None };
        buffer.pieces()
    }
}

pub enum Source {
    Message(Buffer, Waiter),
    /// Looked up for each piece, since the region may be unmapped between two.
    Region {
        region: u64,
        address: u64,
    },
}

/// An operation that waits for the peer or the transport. Its id is what the wire carries.
pub enum Awaited {
    Offered(Offered),
    /// A reply, which also confirms the first `writes` puts and atomics.
    Reply {
        waiter: Waiter,
        writes: u64,
        old_value: SpanMut<'static>,
        /// The tag, the length and the date of a synchronous send.
        send: Option<(u64, u32, u32)>,
    },
    Transfer(Transfer),
    /// The reply that lets a [zero-copy](Push::zero_copy) push send its last byte.
    Receipt(Push),
    /// A put or a get by the transport, of the caller's own bytes.
    Device {
        waiter: Waiter,
        len: usize,
    },
    /// An atomic by the transport, or an access that has a buffer to keep.
    DeviceKeeping {
        waiter: Waiter,
        buffer: Buffer,
        old_value: Option<SpanMut<'static>>,
    },
}

impl Awaited {
    pub fn waiter(&self) -> Waiter {
        match self {
            Self::Offered(offered) => offered.waiter,
            Self::Transfer(transfer) => transfer.waiter,
            Self::Receipt(push) => push.waiter(),
            Self::Reply { waiter, .. }
            | Self::Device { waiter, .. }
            | Self::DeviceKeeping { waiter, .. } => *waiter,
        }
    }

    /// Whether it is a send that the peer gives back if asked to, unless a receive has matched it.
    pub fn can_be_withdrawn(&self) -> bool {
        matches!(self, Self::Offered(_) | Self::Reply { send: Some(_), .. })
    }
}

/// Where the rest of the peer's last message goes.
#[derive(Default)]
pub enum Inflow {
    #[default]
    None,
    Receive(Transfer),
    Unexpected {
        tag: u64,
        bytes: Vec<u8>,
        len: usize,
    },
    Active(ActiveMessage),
    Put {
        region: u64,
        address: u64,
        left: usize,
        id: u64,
        refusal: Option<Error>,
    },
}

#[repr(C)]
pub struct Link {
    // What the short path touches comes first, to share cache lines.
    /// The connection that the peer's messages come on.
    pub inbound: Option<Route>,
    /// The connection to send on, until it is being closed.
    pub lane: Option<Route>,
    /// The same, if it is the inlined transport's. Otherwise one that does not exist.
    pub inlined: Conn,
    pub credit: i64,
    /// Credit that the peer has spent and we have not returned.
    pub owed: u64,
    /// Payloads below this size go in one eager message.
    pub short_limit: usize,
    pub sent: u64,
    pub received: u64,
    pub backlog: VecDeque<Op>,

    pub id: Id,
    pub is_scheduled: bool,
    pub is_unsettled: bool,
    pub is_set_aside: bool,
    /// Whether the peer has had a message buffered since it last got credit.
    pub has_buffered: bool,
    pub account: Account,
    /// Whether some of its messages are [withheld](super::withholding).
    pub has_withheld: bool,
    pub can_get: bool,
    /// The context whose keys are good here. Zero unless the lane is open.
    pub peer_context: u32,
    /// The id of the lane's kind of transport, by which a key knows it.
    pub lane_kind: u8,
    pub ordering: Ordering,
    pub reliance: Reliance,
    /// How often the transport has told of anything but a message: a sign of life for deadlines.
    pub reports: u64,
    /// How many sends the transport has answered with "posted", and how many of those are done.
    pub posted: (u64, u64),
    /// How many of those the foremost flush or close waits for, once it has a turn.
    pub flushed_up_to: Option<u64>,
    pub waiting_for_posted: VecDeque<(u64, Waiter)>,
    pub replies: VecDeque<Reply>,
    pub pushes: VecDeque<Push>,
    /// Those that wait to be packed, behind one of the others that is in pieces too.
    pub unfed: VecDeque<Push>,
    /// Whether any of the pushes may answer a get.
    pub may_push_regions: bool,
    pub fairness: Fairness,
    /// The offers that wait to be [acted on](Self::act_on_offer).
    pub to_fetch: VecDeque<Id>,
    pub awaited: Slab<Awaited>,
    pub inflow: Inflow,
    pub stream: Stream,
    pub wireup: Wireup,
    pub closing: Closing,
    /// When the lane last had something new put in it while it was empty.
    pub busy_since: u32,
    pub hold: Option<Hold>,
}

impl Link {
    pub fn new(id: Id, account: Account, wireup: Wireup) -> Self {
        Self {
            inbound: None,
            lane: None,
            inlined: Conn(u32::MAX),
            credit: budget::WINDOW,
            owed: 0,
            short_limit: 0,
            sent: 0,
            received: 0,
            backlog: VecDeque::new(),
            id,
            is_scheduled: false,
            is_unsettled: false,
            is_set_aside: false,
            has_buffered: false,
            account,
            has_withheld: false,
            can_get: true,
            peer_context: 0,
            lane_kind: 0,
            ordering: Ordering::default(),
            reliance: Reliance::default(),
            reports: 0,
            posted: (0, 0),
            flushed_up_to: None,
            waiting_for_posted: VecDeque::new(),
            replies: VecDeque::new(),
            pushes: VecDeque::new(),
            unfed: VecDeque::new(),
            may_push_regions: false,
            fairness: Fairness::default(),
            to_fetch: VecDeque::new(),
            awaited: Slab::default(),
            inflow: Inflow::None,
            stream: Stream::default(),
            wireup,
            closing: Closing::default(),
            busy_since: 0,
            hold: None,
        }
    }

    pub fn schedule(&mut self, hub: &mut Hub) {
        if !std::mem::replace(&mut self.is_scheduled, true) {
            hub.scheduled.push(self.id);
        }
    }

    #[inline(always)]
    pub fn unsettle(&mut self, hub: &mut Hub) {
        if !std::mem::replace(&mut self.is_unsettled, true) {
            hub.unsettled.push(self.id);
        }
    }

    pub fn enqueue(&mut self, hub: &mut Hub, op: Op) {
        if self.backlog.is_empty() {
            self.busy_since = hub.clock.now();
        }
        self.backlog.push_back(op);
        self.fairness.note_operation();
        self.unsettle(hub);
        self.schedule(hub);
    }

    pub fn reply(&mut self, hub: &mut Hub, kind: u8, word: u64, body: &[u64]) {
        self.replies.push_back(Reply::new(kind, word, body));
        self.schedule(hub);
    }

    pub fn refuse(&mut self, hub: &mut Hub, id: u64, error: &Error) {
        let text = wire::encode_refusal(error);
        self.replies.push_back(Reply { kind: kind::REFUSAL, word: id, words: ([0; 2], 0), text });
        self.schedule(hub);
    }

    /// Whether the transport has yet to send some of the messages that it has taken.
    #[inline(always)]
    pub fn has_posted(&self) -> bool {
        self.posted.0 > self.posted.1
    }

    /// Has `waiter` wait for those messages. False if there are none.
    #[inline(always)]
    pub fn wait_until_sent(&mut self, waiter: Waiter) -> bool {
        if self.has_posted() {
            self.waiting_for_posted.push_back((self.posted.0, waiter));
        }
        self.has_posted()
    }

    /// Completes `waiter` once everything that has been posted so far is done.
    pub fn complete_when_sent(&mut self, hub: &mut Hub, waiter: Waiter) {
        if !self.wait_until_sent(waiter) {
            hub.complete(waiter, Outcome::default());
        }
    }

    pub fn on_sent(&mut self, hub: &mut Hub, count: usize, in_place: bool) {
        self.posted.1 += count as u64;
        while let Some((_, waiter)) =
            self.waiting_for_posted.pop_front_if(|(until, _)| *until <= self.posted.1)
        {
            hub.succeed(waiter, (0, 0), in_place);
        }
        self.reconsider(hub);
    }

    /// Has the lane looked at again, if it or a close may be waiting for what just happened.
    #[inline(always)]
    pub fn reconsider(&mut self, hub: &mut Hub) {
        if !self.backlog.is_empty() || self.closing.has_begun() {
            self.schedule(hub);
        }
    }

    /// Ends the operation that a reply or a refusal answers.
    #[inline(always)]
    pub fn on_reply(
        &mut self,
        hub: &mut Hub,
        id: u64,
        result: Result<u64>,
        in_place: bool,
    ) -> Result<()> {
        match self.awaited.get_mut(Id(id)) {
            Some(Awaited::Offered(offered)) if offered.answer.is_none() => {
                if result.is_ok() {
                    offered.succeed(hub);
                }
                offered.answer = Some(result.map(|_| None));
                self.see_to(hub, id, Task::Rendezvous);
            }
            Some(&mut Awaited::Reply { waiter, writes, old_value, send }) => {
                self.awaited.forget(Id(id));
                self.ordering.confirm(writes);
                match result {
                    Ok(old) => {
                        atomic::store_result(old_value, old);
                        hub.succeed(waiter, (old, 0), in_place);
                    }
                    Err(refusal) if send.is_some() => hub.complete(waiter, refusal.into()),
                    Err(refusal) => self.fail_started(hub, Culprit::Write(writes), waiter, refusal),
                }
                self.note_access_ended(hub, in_place);
                return Ok(());
            }
            Some(Awaited::Transfer(transfer)) if transfer.is_get() && result.is_err() => {
                self.end_transfer(hub, Id(id), result.err());
            }
            Some(Awaited::Receipt(_)) if result.is_ok() => {
                if let Some(Awaited::Receipt(push)) = self.awaited.remove(Id(id)) {
                    self.pushes.push_front(push);
                    self.schedule(hub);
                }
            }
            None if id == 0 => {
                // Replies keep their order, so each flush that is yet to be confirmed follows it.
                let unconfirmed = Culprit::Write(self.ordering.confirmed + 1);
                result.map_or_else(|why| self.fail_flush_after(unconfirmed, &why), drop);
            }
            _ => return Err(wire::malformed()),
        }
        self.reconsider(hub);
        Ok(())
    }

    /// Whether an operation that this side started has yet to go to the transport.
    pub fn has_queued(&self) -> bool {
        self.backlog.iter().any(|op| !matches!(op, Op::Notice(_) | Op::Answers))
            || self.pushes.iter().any(|push| matches!(push.source, Source::Message(..)))
    }

    /// Whether the ordered lane holds anything but the place of answers.
    pub fn has_backlog(&self) -> bool {
        self.backlog.iter().any(|op| !matches!(op, Op::Answers))
    }

    /// Whether anything of this side's own is queued, or waits for the peer.
    pub fn is_busy(&self) -> bool {
        self.has_backlog()
            || self.has_queued()
            || !self.awaited.is_empty()
            || self.ordering.device_accesses > 0
    }

    /// How many pushes wait to send their last byte.
    pub fn receipts(&self) -> usize {
        self.awaited.iter().filter(|(_, it)| matches!(it, Awaited::Receipt(_))).count()
    }

    /// Whether all has left, answers too.
    pub fn has_sent_all(&self) -> bool {
        self.backlog.is_empty()
            && self.replies.is_empty()
            && self.pushes.is_empty()
            && !self.has_posted()
    }
}

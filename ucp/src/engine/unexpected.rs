//! Tagged messages that have come before their receives, and where their bytes wait.

use super::budget::{Account, charge};
use super::hub::Hub;
use super::matching::Node;
use super::wire::Offer;
use ucs::{Span, SpanMut, slab::Id};
use uct::Loan;

/// Unexpected messages up to this long need no allocation.
const INLINE: usize = 46;

/// An unexpected message.
#[derive(Default)]
pub struct Arrived {
    pub body: Body,
    pub since: u32,
    pub account: Account,
}

pub enum Body {
    Short(u8, [u8; INLINE]),
    Long(Vec<u8>),
    Borrowed(Loan),
    /// Its sender waits to hear of the match.
    Synchronous(Box<(Sender, Vec<u8>)>),
    Offer(Box<(Sender, Offer)>),
}

/// What a vacant place in the queue holds, so that a short message is only copied into it.
impl Default for Body {
    fn default() -> Self {
        Self::Short(0, [0; INLINE])
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Sender {
    pub endpoint: Id,
    pub id: u64,
}

impl Arrived {
    #[inline(always)]
    pub fn len(&self) -> usize {
        match &self.body {
            Body::Offer(offer) => offer.1.len.get() as usize,
            _ => self.bytes().len(),
        }
    }

    #[inline(always)]
    pub fn bytes(&self) -> Span<'_> {
        match &self.body {
            Body::Short(len, bytes) => Span::from(&bytes[..]).take((*len).into()),
            Body::Long(bytes) => bytes[..].into(),
            Body::Borrowed(loan) => loan.bytes().as_span(),
            Body::Synchronous(message) => message.1[..].into(),
            Body::Offer(_) => Span::EMPTY,
        }
    }

    pub fn is_whole(&self) -> bool {
        !matches!(self.body, Body::Offer(_))
    }

    pub fn sender(&self) -> Option<Sender> {
        match &self.body {
            Body::Synchronous(message) => Some(message.0),
            Body::Offer(offer) => Some(offer.0),
            _ => None,
        }
    }
}

impl Hub {
    /// Keeps a message, if it is short enough to need no allocation.
    #[inline(always)]
    pub fn keep_inline(&mut self, account: Account, tag: u64, bytes: Span<'_>) -> bool {
        if bytes.len() > INLINE {
            return false;
        }
        let kept = self.unexpected.push(tag);
        (kept.since, kept.account) = (self.clock.now(), account);
        if let Body::Short(len, inline) = &mut kept.body {
            *len = bytes.copy_to((&mut inline[..]).into()) as u8;
        }
        true
    }

    /// Keeps a message, if a spare vector suits it.
    #[inline(always)]
    pub fn keep_in_spare(&mut self, account: Account, tag: u64, bytes: Span<'_>) -> bool {
        let Some(vector) = self.spare_bodies.take(bytes.len()) else { return false };
        let kept = self.unexpected.push(tag);
        (kept.since, kept.account) = (self.clock.now(), account);
        // A vacant place has nothing to drop. The vector is filled where it lies, since moving one
        // just after a change to it stalls the processor.
        std::mem::forget(std::mem::replace(&mut kept.body, Body::Long(vector)));
        if let Body::Long(vector) = &mut kept.body {
            bytes.append_to(vector);
        }
        true
    }

    /// Copies out the message that a receive would match, if that is all there is to do.
    /// Returns its tag and its length.
    #[inline(always)]
    pub fn take_now(&mut self, tag: u64, mask: u64, target: SpanMut<'_>) -> Option<(u64, usize)> {
        let node = self.unexpected.find(tag, mask)?;
        self.take_at(node, target)
    }

    #[inline(always)]
    pub fn take_at(&mut self, node: Node, target: SpanMut<'_>) -> Option<(u64, usize)> {
        let message = self.unexpected.get(node)?;
        let account = message.1.account;
        let taken = match message {
            (tag, Arrived { body: Body::Short(len, bytes), .. })
                if usize::from(*len) <= target.len() =>
            {
                let taken = (*tag, Span::from(&bytes[..]).take((*len).into()).copy_to(target));
                self.unexpected.remove(node);
                taken
            }
            _ => self.take_long(node, target)?,
        };
        self.budget.refund(account, charge(0) + taken.1);
        Some(taken)
    }

    #[inline(always)]
    fn take_long(&mut self, node: Node, target: SpanMut<'_>) -> Option<(u64, usize)> {
        let (tag, Arrived { body: Body::Long(bytes), .. }) = self.unexpected.get(node)? else {
            return self.take_borrowed(node, target);
        };
        if bytes.len() > target.len() {
            return None;
        }
        let taken = (*tag, Span::from(&bytes[..]).copy_to(target));
        let body = &mut self.unexpected.remove(node).1.body;
        if let Body::Long(vector) = body {
            self.spare_bodies.keep(std::mem::take(vector));
            std::mem::forget(std::mem::take(body));
        }
        Some(taken)
    }

    #[inline(never)]
    fn take_borrowed(&mut self, node: Node, target: SpanMut<'_>) -> Option<(u64, usize)> {
        let (tag, Arrived { body: Body::Borrowed(loan), .. }) = self.unexpected.get(node)? else {
            return None;
        };
        let bytes = Some(loan.bytes().as_span()).filter(|bytes| bytes.len() <= target.len())?;
        let taken = (*tag, bytes.copy_to(target));
        self.unexpected.remove(node).1.body = Body::default();
        self.loans -= 1;
        Some(taken)
    }

    /// Takes a message out of matching. Its body is to be [recycled](Self::recycle_body).
    #[inline(always)]
    pub fn take_unexpected(&mut self, node: Node) -> (u64, Arrived) {
        let message = self.unexpected.remove(node);
        self.budget.refund(message.1.account, charge(message.1.bytes().len()));
        std::mem::take(message)
    }

    /// Leaves what a message lay in to the next one.
    pub fn recycle_body(&mut self, body: Body) {
        match body {
            Body::Long(vector) => self.spare_bodies.keep(vector),
            Body::Borrowed(_) => self.loans -= 1,
            _ => {}
        }
    }
}

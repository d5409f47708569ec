//! Back-pressure that never becomes deadlock.
//!
//! A sender spends credit on every message that the receiver might have to buffer. The receiver
//! returns it on arrival, unless it is buffering more than its budget, and much of that sender's.
//! Programs do rely on buffering, though, so the budget can [grow](super::growth).

use super::growth::Growth;
use ucs::{Result, error, headroom, log, seldom, slab::Id};

/// The credit with which each endpoint starts.
pub const WINDOW: i64 = 1 << 20;
/// Credit goes back in lumps of at least this much.
pub const LUMP: u64 = WINDOW as u64 / 4;
/// A sender that has less than this buffered is never held.
pub const BURDEN: usize = LUMP as usize;

/// What a message of `len` bytes costs, with the entry that would hold it.
#[inline(always)]
pub fn charge(len: usize) -> usize {
    len.saturating_add(96)
}

/// Whose a buffered message is. There are few, so that one needs no lookup, and endpoints may share them.
#[derive(Clone, Copy, Default)]
pub struct Account(u8);

pub struct Budget {
    pub used: usize,
    /// The part of that in each account. The rest is streams'.
    shares: Box<[usize; 256]>,
    pub limit: usize,
    configured: usize,
    /// The endpoints whose credit is being withheld.
    pub held: Vec<Id>,
    /// Whether a sender may have ceased to be a burden since they were last looked at.
    is_relieved: bool,
    pub growth: Growth,
    warned: bool,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        let (shares, growth) = (Box::new([0; _]), Growth::new());
        let (used, held, is_relieved, warned) = Default::default();
        Self { used, shares, limit, configured: limit, held, is_relieved, growth, warned }
    }

    /// That of the endpoint's slot, unless an earlier tenant has left messages in it.
    pub fn open_account(&self, endpoint: Id) -> Account {
        let usual = endpoint.index() as u8;
        let mut accounts = std::iter::once(usual).chain((0..=u8::MAX).rev()).map(Account);
        accounts.find(|&account| self.share_of(account) == 0).unwrap_or(Account(usual))
    }

    pub fn share_of(&self, sender: Account) -> usize {
        self.shares[usize::from(sender.0)]
    }

    #[inline(always)]
    pub fn is_exceeded(&self) -> bool {
        self.used > self.limit
    }

    /// Whether some of the held endpoints may be due their credit.
    #[inline(always)]
    pub fn can_release(&self) -> bool {
        !self.held.is_empty() && (self.is_relieved || !self.is_exceeded())
    }

    pub fn take_held(&mut self) -> Vec<Id> {
        self.is_relieved = false;
        std::mem::take(&mut self.held)
    }

    #[inline(always)]
    pub fn spend(&mut self, sender: Account, charge: usize) {
        self.shares[usize::from(sender.0)] += charge;
        self.used += charge;
    }

    #[inline(always)]
    pub fn refund(&mut self, sender: Account, charge: usize) {
        let share = &mut self.shares[usize::from(sender.0)];
        *share -= charge;
        let left = *share;
        self.refund_leaving(charge, left);
    }

    /// Refunds a sender that has `left` bytes buffered afterwards, as a stream does by itself.
    #[inline(always)]
    pub fn refund_leaving(&mut self, charge: usize, left: usize) {
        self.used -= charge;
        if self.used <= self.configured {
            self.limit = self.configured;
        } else {
            seldom();
            self.is_relieved |= left < BURDEN && left + charge >= BURDEN;
        }
    }

    /// Fails if the process has no memory for the queues to double.
    pub fn check_headroom(&self) -> Result<()> {
        if self.used < WINDOW as usize || headroom::allows(self.used) {
            return Ok(());
        }
        let used = self.used >> 20;
        Err(error!(
            OutOfMemory,
            "no memory for more than {used} MiB of messages; receive them sooner"
        ))
    }

    pub fn has_grown(&self) -> bool {
        self.limit > self.configured
    }

    pub fn grow(&mut self) {
        self.limit = self.used.saturating_add((self.used / 4).max(WINDOW as usize));
        if !std::mem::replace(&mut self.warned, true) {
            log!(
                Warn,
                "{} bytes of messages wait for receives, and their senders wait for room; \
                 buffering more. Post receives sooner, or raise FERRULE_UNEXPECTED_BUDGET",
                self.used
            );
        }
    }
}

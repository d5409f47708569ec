//! Who may use which DC initiator. This is state alone.
//!
//! A peer holds an initiator until all that it posted there has completed. That keeps its
//! messages in order, and confines an error to it.

use std::collections::VecDeque;

/// How many requests a holder may post while others wait.
pub const QUOTA: usize = 32;

/// Lends initiators `I` to peers `P`, in the order in which they ask.
pub struct Initiators<I, P> {
    idle: Vec<I>,
    line: VecDeque<P>,
}

impl<I, P> Initiators<I, P> {
    pub fn new(idle: Vec<I>) -> Self {
        Self { idle, line: VecDeque::new() }
    }

    /// An initiator, or else a place in line.
    pub fn borrow(&mut self, peer: P) -> Option<I> {
        self.idle.pop().or_else(|| {
            self.line.push_back(peer);
            None
        })
    }

    /// How many more requests a holder may post that has posted `used`.
    pub fn allowance(&self, used: usize) -> usize {
        if self.line.is_empty() { usize::MAX } else { QUOTA.saturating_sub(used) }
    }

    /// Takes an initiator back. It passes to the first in line who `still_waits`, if any.
    pub fn give_back(&mut self, initiator: I, still_waits: impl Fn(&P) -> bool) -> Option<P> {
        let next = std::iter::from_fn(|| self.line.pop_front()).find(still_waits);
        if next.is_none() {
            self.idle.push(initiator);
            self.line.shrink_to(QUOTA);
        }
        next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Copy, PartialEq)]
    enum Peer {
        Idle,
        Waiting { since_turn: usize },
        Holding { initiator: usize, used: usize },
        Dead,
    }

    #[test]
    fn every_peer_gets_a_turn_within_one_round_and_no_initiator_is_lost_or_shared() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (count, mut peers) = (random.usize(1..5), vec![Peer::Idle; random.usize(1..30)]);
            let mut pool = Initiators::new((0..count).collect());
            let mut turns = 0;
            for _ in 0..3000 {
                let (who, dies) = (random.usize(..peers.len()), random.u32(..300) == 0);
                match peers[who] {
                    Peer::Idle => {
                        let holding = |initiator| Peer::Holding { initiator, used: 0 };
                        peers[who] =
                            pool.borrow(who).map_or(Peer::Waiting { since_turn: turns }, holding);
                    }
                    Peer::Waiting { .. } if dies => peers[who] = Peer::Dead,
                    Peer::Holding { initiator, used } if pool.allowance(used) > 0 && !dies => {
                        peers[who] = Peer::Holding { initiator, used: used + QUOTA / 2 };
                    }
                    Peer::Holding { initiator, .. } => {
                        peers[who] = if dies { Peer::Dead } else { Peer::Idle };
                        if let Some(next) =
                            pool.give_back(initiator, |&peer| peers[peer] != Peer::Dead)
                        {
                            let Peer::Waiting { since_turn } = peers[next] else {
                                panic!("seed {seed}")
                            };
                            assert!(turns - since_turn < peers.len(), "seed {seed}");
                            peers[next] = Peer::Holding { initiator, used: 0 };
                            turns += 1;
                        }
                    }
                    Peer::Waiting { .. } => {
                        assert!(pool.idle.is_empty() && pool.allowance(QUOTA) == 0)
                    }
                    Peer::Dead => {}
                }
                let held = peers.iter().filter_map(|peer| match peer {
                    Peer::Holding { initiator, .. } => Some(*initiator),
                    _ => None,
                });
                let mut all: Vec<_> = held.chain(pool.idle.iter().copied()).collect();
                all.sort_unstable();
                assert!(all.into_iter().eq(0..count), "seed {seed}");
            }
        }
    }
}

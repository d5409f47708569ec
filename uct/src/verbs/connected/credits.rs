//! How many packets a peer has room for. This is state alone.
//!
//! Grants are running totals, so they may arrive by any path and in any order.

#[derive(Default)]
pub struct Credits {
    spent: u32,
    /// What `spent` may reach.
    limit: u32,
    consumed: u32,
    /// `consumed`, when the peer was last granted anything.
    granted_at: u32,
}

impl Credits {
    #[inline]
    pub fn can_spend(&self) -> bool {
        self.spent != self.limit
    }

    #[inline]
    pub fn spend(&mut self) {
        self.spent = self.spent.wrapping_add(1);
    }

    #[inline]
    pub fn accept_grant(&mut self, limit: u32) {
        if limit.wrapping_sub(self.limit) as i32 > 0 {
            self.limit = limit;
        }
    }

    /// Counts a packet, and says whether a grant can no longer wait for a packet to ride on.
    #[inline]
    pub fn consume(&mut self, window: u32) -> bool {
        self.consumed = self.consumed.wrapping_add(1);
        self.consumed.wrapping_sub(self.granted_at) == window.div_ceil(2)
    }

    #[inline]
    pub fn grant(&mut self, window: u32) -> u32 {
        self.granted_at = self.consumed;
        self.consumed.wrapping_add(window)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sender_neither_overruns_nor_stalls_when_grants_are_reordered_and_wrap() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (window, start) = (random.u32(1..70), u32::MAX - 100);
            let new = || Credits { spent: start, limit: start, consumed: start, granted_at: start };
            let (mut sender, mut receiver) = (new(), new());
            let (mut grants, mut unconsumed) = (vec![receiver.grant(window)], 0);
            for _ in 0..5000 {
                match random.u8(..3) {
                    0 if sender.can_spend() => {
                        sender.spend();
                        unconsumed += 1;
                    }
                    1 if unconsumed > 0 => {
                        unconsumed -= 1;
                        if receiver.consume(window) || random.u8(..20) == 0 {
                            grants.push(receiver.grant(window));
                        }
                    }
                    2 if !grants.is_empty() => {
                        sender.accept_grant(grants.swap_remove(random.usize(..grants.len())));
                    }
                    _ => {}
                }
                assert!(unconsumed <= window, "seed {seed}");
                assert!(sender.can_spend() || unconsumed > 0 || !grants.is_empty(), "seed {seed}");
            }
        }
    }
}

//! How many packets a peer has room for. This is state alone.
//!
//! Grants are running totals, so they may arrive by any path and in any order.

pub struct Credits {
    spent: u32,
    /// What `spent` may reach.
    limit: u32,
    consumed: u32,
    /// `consumed`, when the peer was last granted anything.
    granted_at: u32,
    /// How many packets the peer may have under way.
    window: u32,
}

impl Credits {
    pub fn new(window: u32) -> Self {
        Self { spent: 0, limit: 0, consumed: 0, granted_at: 0, window }
    }

    pub fn window(&self) -> u32 {
        self.window
    }

    /// Says by how much it grew. It never shrinks, since a grant cannot be taken back.
    pub fn widen(&mut self, window: u32) -> u32 {
        let growth = window.saturating_sub(self.window);
        self.window += growth;
        growth
    }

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
    pub fn consume(&mut self) -> bool {
        self.consumed = self.consumed.wrapping_add(1);
        self.consumed.wrapping_sub(self.granted_at) == self.window.div_ceil(2)
    }

    #[inline]
    pub fn grant(&mut self) -> u32 {
        self.granted_at = self.consumed;
        self.consumed.wrapping_add(self.window)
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
            let [spent, limit, consumed, granted_at] = [start; 4];
            let new = || Credits { spent, limit, consumed, granted_at, window };
            let (mut sender, mut receiver) = (new(), new());
            let (mut grants, mut unconsumed) = (vec![receiver.grant()], 0);
            for _ in 0..5000 {
                match random.u8(..3) {
                    0 if sender.can_spend() => {
                        sender.spend();
                        unconsumed += 1;
                    }
                    1 if unconsumed > 0 => {
                        unconsumed -= 1;
                        if receiver.consume() || random.u8(..20) == 0 {
                            receiver.widen(random.u32(..70));
                            grants.push(receiver.grant());
                        }
                    }
                    2 if !grants.is_empty() => {
                        sender.accept_grant(grants.swap_remove(random.usize(..grants.len())));
                    }
                    _ => {}
                }
                assert!(unconsumed <= receiver.window(), "seed {seed}");
                assert!(sender.can_spend() || unconsumed > 0 || !grants.is_empty(), "seed {seed}");
            }
        }
    }
}

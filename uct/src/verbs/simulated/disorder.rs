//! Datagrams that come twice, or late.

/// A datagram on a detour.
pub struct Stray {
    pub to: u32,
    pub bytes: Vec<u8>,
    pub solicited: bool,
}

pub struct Disorder {
    random: fastrand::Rng,
    strays: Vec<Stray>,
}

impl Disorder {
    pub fn new(seed: u64) -> Self {
        Self { random: fastrand::Rng::with_seed(seed), strays: Vec::new() }
    }

    /// Takes a datagram, and returns those that arrive now.
    pub fn pass(&mut self, to: u32, bytes: Vec<u8>, solicited: bool) -> Vec<Stray> {
        let copy = || Stray { to, bytes: bytes.clone(), solicited };
        let (is_late, is_doubled) = (self.random.u8(..10) == 0, self.random.u8(..10) == 0);
        let mut arrivals: Vec<_> = (!is_late).then(copy).into_iter().collect();
        arrivals.extend(self.strays.extract_if(.., |_| self.random.u8(..16) == 0));
        self.strays.extend((is_late || is_doubled).then(copy));
        arrivals
    }
}

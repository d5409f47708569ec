//! A worker's transports, by number, with the inlined one also by its own type.

use std::any::Any;
use std::ops::{Index, IndexMut};
use uct::{Transport, registry::Inlined};

#[derive(Default)]
pub struct Transports {
    pub inlined: Option<Inlined>,
    /// The bit of the inlined one's number, or zero.
    pub inlined_bit: u32,
    /// `None` stands for the inlined one.
    boxed: Vec<Option<Box<dyn Transport>>>,
}

impl Transports {
    pub fn push(&mut self, transport: Box<dyn Transport>) {
        if self.inlined.is_some() || !(&*transport as &dyn Any).is::<Inlined>() {
            return self.boxed.push(Some(transport));
        }
        self.inlined = (transport as Box<dyn Any>).downcast().ok().map(|inlined| *inlined);
        self.inlined_bit = 1 << self.boxed.len();
        self.boxed.push(None);
    }
}

impl Index<usize> for Transports {
    type Output = dyn Transport;

    fn index(&self, number: usize) -> &dyn Transport {
        match (&self.boxed[number], &self.inlined) {
            (Some(boxed), _) => &**boxed,
            (None, Some(inlined)) => inlined,
            (None, None) => unreachable!("`push` leaves a gap only for the inlined transport"),
        }
    }
}

impl IndexMut<usize> for Transports {
    #[inline(always)]
    fn index_mut(&mut self, number: usize) -> &mut dyn Transport {
        match (&mut self.boxed[number], &mut self.inlined) {
            (Some(boxed), _) => &mut **boxed,
            (None, Some(inlined)) => inlined,
            (None, None) => unreachable!("`push` leaves a gap only for the inlined transport"),
        }
    }
}

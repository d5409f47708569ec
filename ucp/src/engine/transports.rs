//! A worker's transports, by number, with the inlined one also by its own type.

use super::hub::Route;
use std::any::Any;
use std::ops::{Index, IndexMut};
use ucs::Span;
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

    /// A transport that is not the inlined one.
    #[inline(always)]
    pub fn boxed(&mut self, number: usize) -> Option<&mut dyn Transport> {
        self.boxed.get_mut(number)?.as_deref_mut()
    }

    /// [`Transport::send_now`], with no call for the inlined one.
    #[inline(always)]
    pub fn send_now(&mut self, route: Route, kind: u8, word: u64, payload: Span<'_>) -> bool {
        match (self.boxed.get_mut(route.transport), &mut self.inlined) {
            (Some(Some(boxed)), _) => boxed.send_now(route.conn, kind, word, payload),
            (_, Some(inlined)) => inlined.send_now(route.conn, kind, word, payload),
            (_, None) => false,
        }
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

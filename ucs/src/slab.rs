//! A slab whose ids carry a generation, so that a stale or forged id finds nothing.

/// An index and a generation in 64 bits. Never zero, so the wire can use zero for "none".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Id(pub u64);

impl Id {
    /// The slot. Slots are reused, and stay as dense as the peak population.
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0 as u32 as usize
    }

    /// The id of the slot's next tenant.
    #[inline(always)]
    fn successor(self) -> Self {
        const GENERATION: u64 = 1 << 32;
        Self(self.0.checked_add(GENERATION).unwrap_or(GENERATION | self.index() as u64))
    }
}

/// From this many slots on, a slab grows by a sixteenth. Doubling would double what each costs.
const LARGE: usize = 64;

struct Slot<T> {
    id: Id,
    value: Option<T>,
}

/// Values addressed by [`Id`].
pub struct Slab<T> {
    slots: Vec<Slot<T>>,
    vacant: Vec<u32>,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), vacant: Vec::new() }
    }
}

impl<T> Slab<T> {
    /// Stores `value`.
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Id {
        self.insert_with(|| value)
    }

    /// The same, which lets a large value be made in its slot.
    #[inline(always)]
    pub fn insert_with(&mut self, value: impl FnOnce() -> T) -> Id {
        let index = self.vacant.pop().unwrap_or_else(|| self.grow());
        let slot = &mut self.slots[index as usize];
        slot.id = slot.id.successor();
        // The slot was vacant, which the compiler cannot know.
        std::mem::forget(slot.value.replace(value()));
        slot.id
    }

    #[inline(never)]
    fn grow(&mut self) -> u32 {
        let index = self.slots.len();
        if index == self.slots.capacity() && index >= LARGE {
            self.slots.reserve_exact(index / 16);
        }
        self.slots.push(Slot { id: Id(index as u64), value: None });
        index as u32
    }

    /// What the next [`insert`](Self::insert) will return.
    #[inline(always)]
    pub fn next_id(&self) -> Id {
        let reused = self.vacant.last().and_then(|&index| self.slots.get(index as usize));
        reused.map_or(Id(self.slots.len() as u64), |slot| slot.id).successor()
    }

    /// The value, unless it has been removed.
    #[inline(always)]
    pub fn get(&self, id: Id) -> Option<&T> {
        self.slots.get(id.index()).filter(|slot| slot.id == id)?.value.as_ref()
    }

    /// The value, unless it has been removed.
    #[inline(always)]
    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        self.slots.get_mut(id.index()).filter(|slot| slot.id == id)?.value.as_mut()
    }

    /// Takes the value out.
    pub fn remove(&mut self, id: Id) -> Option<T> {
        let value = self.slots.get_mut(id.index()).filter(|slot| slot.id == id)?.value.take()?;
        self.vacant.push(id.index() as u32);
        Some(value)
    }

    /// Drops the value where it is, which spares a large one the move.
    #[inline(always)]
    pub fn discard(&mut self, id: Id) {
        let is_tenant = |slot: &&mut Slot<T>| slot.id == id && slot.value.is_some();
        if let Some(slot) = self.slots.get_mut(id.index()).filter(is_tenant) {
            slot.value = None;
            self.vacant.push(id.index() as u32);
        }
    }

    /// The id of the value in slot `index`.
    pub fn id_at(&self, index: usize) -> Option<Id> {
        self.slots.get(index).filter(|slot| slot.value.is_some()).map(|slot| slot.id)
    }

    /// The value in slot `index`, for holders who cannot outlive it.
    #[inline(always)]
    pub fn at_mut(&mut self, index: usize) -> Option<&mut T> {
        self.slots.get_mut(index)?.value.as_mut()
    }

    /// Takes the value out of slot `index`.
    pub fn remove_at(&mut self, index: usize) -> Option<T> {
        self.remove(self.id_at(index)?)
    }

    /// How many values there are.
    #[inline]
    pub fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    /// How many slots there are, vacant or not.
    pub fn slots(&self) -> usize {
        self.slots.len()
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Every value, in slot order.
    pub fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.slots.iter().filter_map(|slot| Some((slot.id, slot.value.as_ref()?)))
    }

    /// Every value, in slot order.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Id, &mut T)> {
        self.slots.iter_mut().filter_map(|slot| Some((slot.id, slot.value.as_mut()?)))
    }

    /// The ids of the values that satisfy `wanted`, for a loop that changes the slab.
    pub fn ids_where(&self, wanted: impl Fn(&T) -> bool) -> Vec<Id> {
        self.iter().filter(|(_, value)| wanted(value)).map(|(id, _)| id).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_id_misses_the_slots_next_tenant() {
        let mut slab = Slab::default();
        let first = slab.insert('a');
        assert_eq!(slab.remove(first), Some('a'));
        let second = slab.insert('b');
        assert_eq!(second.index(), first.index());
        assert_eq!((slab.remove(first), slab.get(Id(0))), (None, None));
        assert_eq!(slab.get(second), Some(&'b'));
    }

    #[test]
    fn the_next_id_is_known_for_a_new_slot_and_a_reused_one() {
        let mut slab = Slab::default();
        for _ in 0..3 {
            let foretold = slab.next_id();
            assert_eq!(slab.insert(()), foretold);
            (0..2).for_each(|_| slab.discard(foretold));
            assert!(slab.is_empty() && slab.slots() == 1);
        }
    }
}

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

    /// The same generation, with another index.
    #[inline(always)]
    fn at(self, index: u32) -> Self {
        Self(self.0 & !u64::from(u32::MAX) | u64::from(index))
    }

    /// The id of the next generation in slot `index`.
    #[inline(always)]
    fn successor(self, index: u32) -> Self {
        const GENERATION: u64 = 1 << 32;
        Self(self.0.checked_add(GENERATION).unwrap_or(GENERATION)).at(index)
    }
}

/// From this many slots on, a slab grows by a sixteenth. Doubling would double what each costs.
const LARGE: usize = 64;

struct Slot<T> {
    /// While it is vacant, its last tenant's generation and the index of the next vacant slot.
    id: Id,
    value: Option<T>,
}

/// Values addressed by [`Id`].
pub struct Slab<T> {
    slots: Vec<Slot<T>>,
    /// The first vacant slot, which may be the one after the last.
    vacant: u32,
    len: u32,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), vacant: 0, len: 0 }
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
        let index = self.vacant;
        let slot = match self.slots.get_mut(index as usize) {
            Some(slot) => slot,
            None => grow(&mut self.slots),
        };
        // The slot was vacant, which the compiler cannot know.
        std::mem::forget(slot.value.replace(value()));
        (self.vacant, self.len) = (slot.id.index() as u32, self.len + 1);
        slot.id = slot.id.successor(index);
        slot.id
    }

    /// What the next [`insert`](Self::insert) will return.
    #[inline(always)]
    pub fn next_id(&self) -> Id {
        self.slots.get(self.vacant as usize).map_or(Id(0), |slot| slot.id).successor(self.vacant)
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
        self.remove_if(id, |_| true)
    }

    /// Takes the value out if it is `wanted`. Only the parts that the caller then uses are moved.
    #[inline(always)]
    pub fn remove_if(&mut self, id: Id, wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        let slot = self.slots.get_mut(id.index()).filter(|slot| slot.id == id)?;
        let value = slot.value.take_if(|value| wanted(value))?;
        slot.id = id.at(self.vacant);
        (self.vacant, self.len) = (id.index() as u32, self.len - 1);
        Some(value)
    }

    /// Removes a value that owns nothing, and spares it the move and the drop.
    #[inline(always)]
    pub fn forget(&mut self, id: Id) {
        std::mem::forget(self.remove_if(id, |_| true));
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

    /// The same, with its id.
    #[inline(always)]
    pub fn entry_at(&mut self, index: usize) -> Option<(Id, &mut T)> {
        let slot = self.slots.get_mut(index)?;
        Some((slot.id, slot.value.as_mut()?))
    }

    /// Takes the value out of slot `index`.
    pub fn remove_at(&mut self, index: usize) -> Option<T> {
        self.remove(self.id_at(index)?)
    }

    /// How many values there are.
    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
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
        // An empty one may still have very many slots.
        self.iter().take(self.len()).filter(|(_, value)| wanted(value)).map(|(id, _)| id).collect()
    }
}

#[cold]
#[inline(never)]
fn grow<T>(slots: &mut Vec<Slot<T>>) -> &mut Slot<T> {
    let index = slots.len();
    if index == slots.capacity() && index >= LARGE {
        slots.reserve_exact(index / 16);
    }
    slots.push(Slot { id: Id(index as u64 + 1), value: None });
    &mut slots[index]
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
    fn it_agrees_with_a_map_and_stays_as_dense_as_its_peak() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut slab, mut model) = (Slab::default(), std::collections::HashMap::new());
        let (mut ids, mut peak) = (vec![Id(0)], 0);
        for value in 0..20_000 {
            let id = ids[random.usize(ids.len().saturating_sub(200)..ids.len())];
            match random.u8(..8) {
                0 => {
                    let foretold = slab.next_id();
                    assert_eq!(
                        (slab.insert(value), model.insert(foretold, value)),
                        (foretold, None)
                    );
                    ids.push(foretold);
                }
                1..5 => assert_eq!(slab.remove(id), model.remove(&id)),
                5 => {
                    slab.forget(id);
                    model.remove(&id);
                }
                _ => assert_eq!(slab.remove_if(id, |_| false), None),
            }
            peak = model.len().max(peak);
            assert_eq!((slab.get(id), slab.len()), (model.get(&id), model.len()));
        }
        assert_eq!(slab.slots(), peak);
    }

    #[test]
    fn the_next_id_is_known_for_a_new_slot_and_a_reused_one() {
        let mut slab = Slab::default();
        for _ in 0..3 {
            let foretold = slab.next_id();
            assert_eq!(slab.insert(()), foretold);
            (0..2).for_each(|_| slab.forget(foretold));
            assert!(slab.is_empty() && slab.slots() == 1);
        }
    }
}

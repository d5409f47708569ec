//! Tag matching: the oldest entry that matches wins, whatever the masks.
//!
//! Both queues are plain lists until a search has to go deep. They are then indexed by hash,
//! for each distinct mask, until they run empty and the index has no more use.

mod index;
mod list;

use index::Index;
use list::List;
pub use list::Node;

/// How far a search scans before it builds an index.
const SCAN: usize = 12;
/// The unexpected queue indexes no further mask, but for the full one, while this many are in use. MPI uses four.
const MAX_MASKS: usize = 8;

pub struct Receive<T> {
    /// Already masked.
    pub tag: u64,
    pub mask: u64,
    sequence: u64,
    pub value: T,
}

impl<T> Receive<T> {
    #[inline(always)]
    fn key(receive: &Option<Self>) -> u64 {
        receive.as_ref().map_or(0, |receive| key(receive.tag, receive.mask))
    }
}

#[inline(always)]
fn key(tag: u64, mask: u64) -> u64 {
    mask.wrapping_sub(tag & mask)
}

/// Receives that wait for a message.
pub struct Posted<T> {
    list: List<Option<Receive<T>>>,
    sequence: u64,
    /// Each mask in use with its number of receives. Empty while there is no index.
    masks: Vec<(u64, usize)>,
    index: Index,
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self { list: List::default(), sequence: 0, masks: Vec::new(), index: Index::default() }
    }
}

impl<T> Posted<T> {
    #[inline(always)]
    pub fn push(&mut self, tag: u64, mask: u64, value: T) -> Node {
        self.sequence += 1;
        let (node, slot) = self.list.push();
        // The slot is empty, so there is nothing to drop.
        std::mem::forget(slot.replace(Receive {
            tag: tag & mask,
            mask,
            sequence: self.sequence,
            value,
        }));
        if !self.masks.is_empty() {
            self.enter(node, mask);
        }
        node
    }

    #[inline(never)]
    fn enter(&mut self, node: Node, mask: u64) {
        Self::count(&mut self.masks, mask);
        self.index.add(&self.list, node, Receive::key);
    }

    #[inline(always)]
    fn count(masks: &mut Vec<(u64, usize)>, mask: u64) {
        match masks.iter_mut().find(|(known, _)| *known == mask) {
            Some((_, count)) => *count += 1,
            None => masks.push((mask, 1)),
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// The receive, if there is just one.
    #[inline(always)]
    pub fn only(&self) -> Option<&Receive<T>> {
        self.list.first().filter(|&(node, _)| self.list.has_only(node))?.1.as_ref()
    }

    /// Takes the oldest receive that a message with `tag` matches.
    #[inline(always)]
    pub fn take(&mut self, tag: u64) -> Option<T> {
        let (oldest, Some(receive)) = self.list.first()? else { return None };
        let node = match tag & receive.mask == receive.tag {
            true => oldest,
            false if self.list.has_only(oldest) => return None,
            false => self.search(tag)?,
        };
        self.remove(node)
    }

    /// The mask of that receive, which stays.
    pub fn mask_for(&mut self, tag: u64) -> Option<u64> {
        let node = self.search(tag)?;
        Some(self.list.get(node)?.as_ref()?.mask)
    }

    #[inline(never)]
    fn search(&mut self, tag: u64) -> Option<Node> {
        if self.masks.is_empty() {
            let mut scan = Self::receives(&self.list);
            if let Some((node, _)) =
                scan.by_ref().take(SCAN).find(|(_, one)| tag & one.mask == one.tag)
            {
                return Some(node);
            }
            scan.next()?;
            Self::receives(&self.list).for_each(|(_, one)| Self::count(&mut self.masks, one.mask));
            self.index.fill(&self.list, Receive::key);
        }
        let matching = |node| {
            let receive = self.list.get(node)?.as_ref()?;
            (tag & receive.mask == receive.tag).then_some((receive.sequence, node))
        };
        let oldest = |&(mask, _): &_| self.index.bucket(key(tag, mask)).find_map(matching);
        self.masks.iter().filter_map(oldest).min().map(|(_, node)| node)
    }

    pub fn get(&self, node: Node) -> Option<&T> {
        Some(&self.list.get(node)?.as_ref()?.value)
    }

    /// Takes the receive out of a node that has one.
    #[inline(always)]
    pub fn remove(&mut self, node: Node) -> Option<T> {
        let receive = self.list.remove(node).take()?;
        if !self.masks.is_empty() {
            self.leave(node, receive.mask);
        }
        Some(receive.value)
    }

    #[inline(never)]
    fn leave(&mut self, node: Node, mask: u64) {
        self.index.remove(node);
        if let Some(at) = self.masks.iter().position(|&(known, _)| known == mask) {
            self.masks[at].1 -= 1;
            if self.masks[at].1 == 0 {
                self.masks.swap_remove(at);
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Node, &Receive<T>)> {
        Self::receives(&self.list)
    }

    fn receives(list: &List<Option<Receive<T>>>) -> impl Iterator<Item = (Node, &Receive<T>)> {
        list.iter().filter_map(|(node, receive)| Some((node, receive.as_ref()?)))
    }
}

/// Messages that wait for a receive.
pub struct Unexpected<T> {
    list: List<(u64, T)>,
    views: Vec<View>,
}

/// The waiting messages by their tags under one mask.
struct View {
    mask: u64,
    index: Index,
    /// How often the queue has run empty since it was used.
    idle_fillings: usize,
}

impl View {
    #[inline(always)]
    fn oldest<T: Default>(&self, list: &List<(u64, T)>, tag: u64) -> Option<Node> {
        let matches = |(found, _): &(u64, T)| (found ^ tag) & self.mask == 0;
        self.index.bucket(tag & self.mask).find(|&node| list.get(node).is_some_and(matches))
    }
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self { list: List::default(), views: Vec::new() }
    }
}

impl<T: Default> Unexpected<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// Queues a message, which the caller writes over what [`remove`](Self::remove) has left.
    #[inline(always)]
    pub fn push(&mut self, tag: u64) -> &mut T {
        if !self.views.is_empty() {
            return self.push_indexed(tag);
        }
        let (_, (its_tag, value)) = self.list.push();
        *its_tag = tag;
        value
    }

    #[inline(never)]
    fn push_indexed(&mut self, tag: u64) -> &mut T {
        let (node, (its_tag, _)) = self.list.push();
        *its_tag = tag;
        for View { mask, index, .. } in &mut self.views {
            index.add(&self.list, node, |(tag, _)| tag & *mask);
        }
        &mut self.list.get_mut(node).1
    }

    #[inline(always)]
    pub fn oldest(&self) -> Option<&(u64, T)> {
        self.list.first().map(|(_, oldest)| oldest)
    }

    /// The oldest message that a receive of `tag` under `mask` matches.
    #[inline(always)]
    pub fn find(&mut self, tag: u64, mask: u64) -> Option<Node> {
        let (oldest, (found, _)) = self.list.first()?;
        if (found ^ tag) & mask == 0 {
            return Some(oldest);
        }
        let Some(view) = self.views.iter_mut().find(|view| view.mask == mask) else {
            return self.search(tag & mask, mask);
        };
        view.idle_fillings = 0;
        view.oldest(&self.list, tag)
    }

    #[inline(never)]
    fn search(&mut self, tag: u64, mask: u64) -> Option<Node> {
        let has_room = |views: &[View]| views.len() < MAX_MASKS || mask == !0;
        if !has_room(&self.views) {
            self.views.retain(|view| view.idle_fillings <= 1);
        }
        let depth = if has_room(&self.views) { SCAN } else { usize::MAX };
        let mut scan = self.list.iter();
        if let Some((node, _)) =
            scan.by_ref().take(depth).find(|(_, (found, _))| found & mask == tag)
        {
            return Some(node);
        }
        scan.next()?;
        let mut view = View { mask, index: Index::default(), idle_fillings: 0 };
        view.index.fill(&self.list, |(found, _)| found & mask);
        let oldest = view.oldest(&self.list, tag);
        self.views.push(view);
        oldest
    }

    #[inline(always)]
    pub fn get(&self, node: Node) -> Option<&(u64, T)> {
        self.list.get(node)
    }

    /// Takes a message that has been found out of the queue, and leaves it where it lies.
    #[inline(always)]
    pub fn remove(&mut self, node: Node) -> &mut (u64, T) {
        for view in &mut self.views {
            view.index.remove(node);
        }
        if !self.views.is_empty() && self.list.has_only(node) {
            self.drop_idle_views();
        }
        self.list.remove(node)
    }

    /// A queue that was searched deep tends to be so again, and indexing a message as it arrives
    /// overlaps the wait for the next. After a flood an index is slow to build, and so stays longer.
    #[cold]
    #[inline(never)]
    fn drop_idle_views(&mut self) {
        self.views.retain_mut(|view| {
            view.idle_fillings += 1;
            view.idle_fillings <= 1 + view.index.room() / 64
        });
    }

    pub fn iter(&self) -> impl Iterator<Item = (Node, &(u64, T))> {
        self.list.iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_first<T>(model: &mut Vec<T>, matches: impl Fn(&T) -> bool) -> Option<T> {
        model.iter().position(matches).map(|at| model.remove(at))
    }

    #[test]
    fn exact_tags_get_an_index_after_any_masks_and_a_large_one_lasts() {
        let mut unexpected = Unexpected::<()>::default();
        (0..1000).for_each(|tag| _ = unexpected.push(tag));
        for mask in (0..20).map(|bit| !(1 << 32 << bit)).chain([!0]) {
            assert!(unexpected.find(999, mask).is_some());
        }
        for tag in (0..1000).chain([0; 10]) {
            if unexpected.is_empty() {
                unexpected.push(tag);
            }
            let node = unexpected.find(tag, !0).unwrap();
            unexpected.remove(node);
        }
        assert!(unexpected.views.iter().any(|view| view.mask == !0));
    }

    #[test]
    fn an_idle_index_makes_room_for_one_in_use() {
        let mut unexpected = Unexpected::<()>::default();
        for mask in (0..2 * MAX_MASKS).map(|bit| !(1 << 32 << bit)) {
            (0..2000).for_each(|tag| _ = unexpected.push(tag));
            assert!(unexpected.find(1999, mask).is_some());
            assert!(unexpected.views.iter().any(|view| view.mask == mask));
            while let Some(oldest) = unexpected.find(0, 0) {
                unexpected.remove(oldest);
            }
        }
    }

    #[test]
    fn both_queues_agree_with_plain_lists() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let masks: Vec<u64> =
                (0..random.usize(1..14)).map(|_| random.u64(..) | random.u64(..)).collect();
            let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
            let (mut receives, mut messages) = (Vec::new(), Vec::new());
            for step in 0..2000 {
                let (tag, mask) = (random.u64(..256), masks[random.usize(..masks.len())]);
                // The queues fill and drain in waves, so that indexes come and go.
                if random.u8(..10) < if step / 250 % 2 == 0 { 7 } else { 1 } {
                    receives.push((tag, mask, step, posted.push(tag, mask, step)));
                    messages.push((tag, step));
                    *unexpected.push(tag) = step;
                } else if random.u8(..8) == 0 && !receives.is_empty() {
                    let (_, _, cancelled, node) = receives.remove(random.usize(..receives.len()));
                    assert_eq!(posted.remove(node), Some(cancelled), "seed {seed}");
                } else {
                    let tag = random.choice(&receives).map_or(tag, |receive| receive.0);
                    let receive =
                        take_first(&mut receives, |(wanted, mask, ..)| (wanted ^ tag) & mask == 0);
                    assert_eq!(posted.take(tag), receive.map(|receive| receive.2), "seed {seed}");
                    let message = take_first(&mut messages, |(found, _)| (found ^ tag) & mask == 0);
                    let found = unexpected.find(tag, mask).map(|node| *unexpected.remove(node));
                    assert_eq!(found, message, "seed {seed}");
                }
            }
        }
    }
}

//! Tag matching: the oldest entry that matches wins, whatever the masks.
//!
//! Both queues are plain lists until a search has to go deep. They are then indexed by hash,
//! for each distinct mask, until they next run empty.

mod index;
mod list;

use index::Index;
use list::List;
pub use list::Node;

/// How far a search scans before it builds an index.
const SCAN: usize = 12;
/// The unexpected queue keeps indexes for this many masks. MPI uses four.
const MAX_MASKS: usize = 8;

pub struct Receive<T> {
    /// Already masked.
    pub tag: u64,
    pub mask: u64,
    sequence: u64,
    pub value: T,
}

/// Receives that wait for a message.
pub struct Posted<T> {
    list: List<Receive<T>>,
    sequence: u64,
    /// Each mask in use with its number of receives. Empty while there is no index.
    masks: Vec<(u64, usize)>,
    index: Index<(u64, u64)>,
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
        let node =
            self.list.push(Receive { tag: tag & mask, mask, sequence: self.sequence, value });
        if !self.masks.is_empty() {
            Self::enter(&mut self.masks, &mut self.index, node, tag & mask, mask);
        }
        node
    }

    #[inline(never)]
    fn enter(
        masks: &mut Vec<(u64, usize)>,
        index: &mut Index<(u64, u64)>,
        node: Node,
        tag: u64,
        mask: u64,
    ) {
        match masks.iter_mut().find(|(known, _)| *known == mask) {
            Some((_, count)) => *count += 1,
            None => masks.push((mask, 1)),
        }
        index.push((mask, tag), node);
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// Whether there are only a few receives, and `tag` matches none.
    #[inline(always)]
    pub fn rules_out(&self, tag: u64) -> bool {
        self.masks.is_empty()
            && self
                .list
                .iter()
                .enumerate()
                .all(|(depth, (_, it))| depth < 2 && tag & it.mask != it.tag)
    }

    /// Takes the oldest receive that a message with `tag` matches.
    #[inline(always)]
    pub fn take(&mut self, tag: u64) -> Option<T> {
        let (oldest, receive) = self.list.first()?;
        let node = if tag & receive.mask == receive.tag { oldest } else { self.search(tag)? };
        self.remove(node)
    }

    #[inline(never)]
    fn search(&mut self, tag: u64) -> Option<Node> {
        if self.masks.is_empty() {
            let mut scan = self.list.iter();
            if let Some((node, _)) =
                scan.by_ref().take(SCAN).find(|(_, one)| tag & one.mask == one.tag)
            {
                return Some(node);
            }
            scan.next()?;
            for (node, receive) in self.list.iter() {
                Self::enter(&mut self.masks, &mut self.index, node, receive.tag, receive.mask);
            }
        }
        let candidates =
            self.masks.iter().filter_map(|&(mask, _)| self.index.oldest((mask, tag & mask)));
        candidates.min_by_key(|&node| self.list.get(node).map(|receive| receive.sequence))
    }

    pub fn get(&self, node: Node) -> Option<&T> {
        self.list.get(node).map(|receive| &receive.value)
    }

    #[inline(always)]
    pub fn remove(&mut self, node: Node) -> Option<T> {
        let receive = self.list.remove(node)?;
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
        self.list.iter()
    }
}

/// Messages that wait for a receive.
pub struct Unexpected<T> {
    list: List<(u64, T)>,
    indexes: Vec<(u64, Index<u64>)>,
    /// Kept for its memory, since queues that were deep tend to be so again.
    spare: Index<u64>,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self { list: List::default(), indexes: Vec::new(), spare: Index::default() }
    }
}

impl<T> Unexpected<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    #[inline(always)]
    pub fn push(&mut self, tag: u64, value: T) -> Option<&mut T> {
        let node = self.list.push((tag, value));
        if !self.indexes.is_empty() {
            self.enter(tag, node);
        }
        self.list.get_mut(node).map(|(_, value)| value)
    }

    #[inline(never)]
    fn enter(&mut self, tag: u64, node: Node) {
        self.indexes.iter_mut().for_each(|(mask, index)| index.push(tag & *mask, node));
    }

    /// The oldest message that a receive of `tag` under `mask` matches.
    #[inline(always)]
    pub fn find(&mut self, tag: u64, mask: u64) -> Option<Node> {
        let (oldest, (found, _)) = self.list.first()?;
        if (found ^ tag) & mask == 0 {
            return Some(oldest);
        }
        match self.indexes.iter().find(|(known, _)| *known == mask) {
            Some((_, index)) => index.oldest(tag & mask),
            None => self.search(tag & mask, mask),
        }
    }

    #[inline(never)]
    fn search(&mut self, tag: u64, mask: u64) -> Option<Node> {
        let depth = if self.indexes.len() < MAX_MASKS { SCAN } else { usize::MAX };
        let mut scan = self.list.iter();
        if let Some((node, _)) =
            scan.by_ref().take(depth).find(|(_, (found, _))| found & mask == tag)
        {
            return Some(node);
        }
        scan.next()?;
        let mut index = std::mem::take(&mut self.spare);
        self.list.iter().for_each(|(node, (found, _))| index.push(found & mask, node));
        let oldest = index.oldest(tag);
        self.indexes.push((mask, index));
        oldest
    }

    pub fn get(&self, node: Node) -> Option<&(u64, T)> {
        self.list.get(node)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, node: Node) -> Option<(&u64, &mut T)> {
        self.list.get_mut(node).map(|(tag, value)| (&*tag, value))
    }

    #[inline(always)]
    pub fn remove(&mut self, node: Node) -> Option<(u64, T)> {
        let removed = self.list.remove(node)?;
        if !self.indexes.is_empty() {
            self.leave(node);
        }
        Some(removed)
    }

    /// Like [`remove`](Self::remove), but it drops the message where it lies.
    #[inline(always)]
    pub fn discard(&mut self, node: Node) {
        let Some(slot) = self.list.unlink(node) else { return };
        *slot = None;
        if !self.indexes.is_empty() {
            self.leave(node);
        }
    }

    #[inline(always)]
    fn leave(&mut self, node: Node) {
        for (_, index) in &mut self.indexes {
            index.remove(node);
        }
        if self.list.is_empty() {
            self.drop_indexes();
        }
    }

    #[cold]
    #[inline(never)]
    fn drop_indexes(&mut self) {
        self.spare = self.indexes.swap_remove(0).1;
        self.indexes.clear();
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
                    unexpected.push(tag, step);
                } else if random.u8(..8) == 0 && !receives.is_empty() {
                    let (_, _, cancelled, node) = receives.remove(random.usize(..receives.len()));
                    assert_eq!(posted.remove(node), Some(cancelled), "seed {seed}");
                } else {
                    let tag = random.choice(&receives).map_or(tag, |receive| receive.0);
                    let receive =
                        take_first(&mut receives, |(wanted, mask, ..)| (wanted ^ tag) & mask == 0);
                    assert_eq!(posted.take(tag), receive.map(|receive| receive.2), "seed {seed}");
                    let message = take_first(&mut messages, |(found, _)| (found ^ tag) & mask == 0);
                    let found = unexpected.find(tag, mask).and_then(|node| unexpected.remove(node));
                    assert_eq!(found, message, "seed {seed}");
                }
            }
        }
    }
}

//! A hash index over the nodes of a list, which finds the oldest one with a key.
//!
//! Each bucket is a ring through its nodes and a head of its own, so that adding and removing take
//! no search and no branch. That makes it several times as quick here as a general map of queues.
//!
//! A key's bucket is its remainder by a prime. Programs count their tags up, in whichever bits, and
//! such tags then never collide. The prime is random, so that no choice of tags keeps colliding.

use super::list::{Links, Node};
use foldhash::quality::RandomState;
use std::hash::BuildHasher;
use std::num::NonZeroU64;

pub trait Key: Copy + Default + Eq {
    fn number(self) -> u64;
}

impl Key for u64 {
    #[inline(always)]
    fn number(self) -> u64 {
        self
    }
}

impl Key for (u64, u64) {
    #[inline(always)]
    fn number(self) -> u64 {
        self.1.wrapping_sub(self.0)
    }
}

pub struct Index<K> {
    /// Each node's key.
    keys: Vec<K>,
    /// Each node's place in its ring, and then each bucket's head.
    links: Vec<Links>,
    buckets: NonZeroU64,
}

impl<K> Default for Index<K> {
    fn default() -> Self {
        Self { keys: Vec::new(), links: Vec::new(), buckets: NonZeroU64::MIN }
    }
}

/// A random prime that is somewhat above `least`.
fn prime_above(least: u64) -> NonZeroU64 {
    let start = least + 2 + RandomState::default().hash_one(least) % (least / 2 + 1);
    let is_prime = |number: &u64| (2..=number.isqrt()).all(|by| !number.is_multiple_of(by));
    (start..).find(is_prime).and_then(NonZeroU64::new).unwrap_or(NonZeroU64::MIN)
}

impl<K: Key> Index<K> {
    #[inline(always)]
    fn head(&self, key: K) -> usize {
        self.keys.len() + (key.number() % self.buckets) as usize
    }

    /// The nodes of one ring, oldest first.
    #[inline(always)]
    fn ring(&self, head: usize) -> impl Iterator<Item = (Node, K)> {
        let mut cursor = head;
        std::iter::from_fn(move || {
            let node = self.links.get(cursor)?.next;
            cursor = node as usize;
            Some((node, *self.keys.get(cursor)?))
        })
    }

    #[inline(always)]
    pub fn oldest(&self, key: K) -> Option<Node> {
        self.ring(self.head(key)).find(|&(_, found)| found == key).map(|(node, _)| node)
    }

    #[inline(always)]
    pub fn push(&mut self, key: K, node: Node) {
        if node as usize >= self.keys.len() {
            self.grow(node);
        }
        let head = self.head(key);
        self.keys[node as usize] = key;
        let links = &mut self.links[..];
        let previous = std::mem::replace(&mut links[head].previous, node);
        links[previous as usize].next = node;
        links[node as usize] = Links { previous, next: head as Node };
    }

    #[cold]
    fn grow(&mut self, node: Node) {
        let len = (node as usize + 1).next_power_of_two();
        let (keys, buckets) = (vec![K::default(); len], prime_above(len as u64));
        let places = 0..(len as u64 + buckets.get()) as Node;
        let links = places.map(|own| Links { previous: own, next: own }).collect();
        let old = std::mem::replace(self, Self { keys, links, buckets });
        let nodes = (old.keys.len()..old.links.len()).flat_map(|head| old.ring(head));
        nodes.for_each(|(node, key)| self.push(key, node));
    }

    #[inline(always)]
    pub fn remove(&mut self, node: Node) {
        let links = &mut self.links[..];
        let Links { previous, next } = links[node as usize];
        links[previous as usize].next = next;
        links[next as usize].previous = previous;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_that_count_up_have_a_bucket_each() {
        for step in [1, 1 << 20, 3 << 40, 1 << 54] {
            let mut index = Index::default();
            (0..1000).for_each(|node| index.push(u64::from(node) * step, node));
            let mut heads = index.keys.len()..index.links.len();
            assert!(heads.all(|head| index.ring(head).count() <= 1), "in steps of {step}");
        }
    }
}

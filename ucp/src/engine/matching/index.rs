//! A hash index over the nodes of a list, which finds the oldest one with a key.
//!
//! It is chained through the nodes themselves, so removing one needs no search. That makes it
//! about three times as quick here as a general map of queues.

use super::list::{NONE, Node};
use foldhash::fast::RandomState;
use std::hash::{BuildHasher, Hash};

/// A node's place in its bucket's ring.
#[derive(Clone, Copy, Default)]
struct Entry<K> {
    key: K,
    previous: Node,
    next: Node,
}

#[derive(Default)]
pub struct Index<K> {
    /// The oldest node of each bucket. There are as many as entries: a power of two.
    buckets: Vec<Node>,
    entries: Vec<Entry<K>>,
    /// Random, so that no choice of tags keeps colliding.
    hasher: RandomState,
}

impl<K: Copy + Default + Eq + Hash> Index<K> {
    #[inline(always)]
    fn bucket(&self, key: K) -> usize {
        self.hasher.hash_one(key) as usize & self.buckets.len().wrapping_sub(1)
    }

    /// The ring that begins at `first`.
    #[inline(always)]
    fn ring(entries: &[Entry<K>], first: Node) -> impl Iterator<Item = (Node, K)> {
        let mut cursor = first;
        std::iter::from_fn(move || {
            let (node, entry) = (cursor, entries.get(cursor as usize)?);
            cursor = if entry.next == first { NONE } else { entry.next };
            Some((node, entry.key))
        })
    }

    #[inline(always)]
    pub fn oldest(&self, key: K) -> Option<Node> {
        let first = *self.buckets.get(self.bucket(key))?;
        Self::ring(&self.entries, first).find(|&(_, found)| found == key).map(|(node, _)| node)
    }

    #[inline(always)]
    pub fn push(&mut self, key: K, node: Node) {
        if node as usize >= self.entries.len() {
            self.grow(node);
        }
        let bucket = self.bucket(key);
        let (mut previous, mut next) = (node, node);
        match self.buckets[bucket] {
            NONE => self.buckets[bucket] = node,
            first => {
                next = first;
                previous = std::mem::replace(&mut self.entries[first as usize].previous, node);
                self.entries[previous as usize].next = node;
            }
        }
        self.entries[node as usize] = Entry { key, previous, next };
    }

    #[cold]
    fn grow(&mut self, node: Node) {
        let len = (node as usize + 1).next_power_of_two();
        let buckets = std::mem::replace(&mut self.buckets, vec![NONE; len]);
        let entries = std::mem::replace(&mut self.entries, vec![Entry::default(); len]);
        let nodes = buckets.into_iter().flat_map(|first| Self::ring(&entries, first));
        nodes.for_each(|(node, key)| self.push(key, node));
    }

    #[inline(always)]
    pub fn remove(&mut self, node: Node) {
        let Entry { key, previous, next } = self.entries[node as usize];
        self.entries[previous as usize].next = next;
        self.entries[next as usize].previous = previous;
        let bucket = self.bucket(key);
        if self.buckets[bucket] == node {
            self.buckets[bucket] = if next == node { NONE } else { next };
        }
    }
}

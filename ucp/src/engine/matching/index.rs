//! A hash index over the nodes of a list, which finds the oldest one with a key.
//!
//! Each bucket is a ring through its nodes and a head of its own, so that adding and removing take
//! no search and no branch. That makes it several times as quick here as a general map of queues.

use super::list::{Links, Node};
use foldhash::quality::RandomState;
use std::hash::{BuildHasher, Hash};

#[derive(Default)]
pub struct Index<K> {
    /// Each node's key. There is room for a power of two of them.
    keys: Vec<K>,
    /// Each node's place in its ring, and then as many heads.
    links: Vec<Links>,
    /// Random, so that no choice of tags keeps colliding.
    hasher: RandomState,
}

impl<K: Copy + Default + Eq + Hash> Index<K> {
    #[inline(always)]
    fn head(&self, key: K) -> usize {
        self.keys.len() + (self.hasher.hash_one(key) as usize & self.keys.len().wrapping_sub(1))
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
        let links = (0..2 * len as Node).map(|own| Links { previous: own, next: own }).collect();
        let keys = vec![K::default(); len];
        let old = std::mem::replace(self, Self { keys, links, hasher: self.hasher.clone() });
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

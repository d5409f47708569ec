//! A hash index over the nodes of a list, which narrows the search for a key to a bucket.
//!
//! Each bucket is a ring through its nodes and a head of its own, so that adding and removing take
//! no search and no branch. That makes it several times as quick here as a general map of queues.
//!
//! A key's bucket is its remainder by a prime. Programs count their tags up, in whichever bits, and
//! such tags then never collide. The prime is random, so that no choice of tags keeps colliding.

use super::list::{Links, List, Node};
use foldhash::quality::RandomState;
use std::hash::BuildHasher;

pub struct Index {
    /// Each node's place in its ring, and then each bucket's head.
    links: Vec<Links>,
    nodes: usize,
    buckets: Divisor,
    /// The low bits that the keys had in common. Without them, neighbours share a cache line.
    idle_bits: u32,
}

impl Default for Index {
    fn default() -> Self {
        Self { links: Vec::new(), nodes: 0, buckets: Divisor::new(1), idle_bits: 0 }
    }
}

/// Takes remainders by Barrett's two multiplications, since a division can outlast a whole search.
#[derive(Clone, Copy)]
struct Divisor {
    value: u64,
    reciprocal: u64,
}

impl Divisor {
    fn new(value: u64) -> Self {
        Self { value, reciprocal: u64::MAX / value }
    }

    #[inline(always)]
    fn remainder(self, of: u64) -> u64 {
        // This quotient is right, or one too small.
        let quotient = ((u128::from(of) * u128::from(self.reciprocal)) >> 64) as u64;
        let rest = of - quotient * self.value;
        rest.min(rest.wrapping_sub(self.value))
    }
}

/// A random prime that is somewhat above `least`.
fn prime_above(least: u64) -> u64 {
    let start = least + 2 + RandomState::default().hash_one(least) % (least / 4 + 1);
    let is_prime = |number: &u64| (2..=number.isqrt()).all(|by| !number.is_multiple_of(by));
    (start..).find(is_prime).unwrap_or(start)
}

impl Index {
    /// How many nodes it has room for.
    pub fn room(&self) -> usize {
        self.nodes
    }

    /// Adds a node that is in `list` already. If that takes more room, all are added anew.
    #[inline(always)]
    pub fn add<T: Default>(&mut self, list: &List<T>, node: Node, key: impl Fn(&T) -> u64) {
        match list.get(node) {
            Some(value) if (node as usize) < self.nodes => self.link(key(value), node),
            _ => self.fill(list, key),
        }
    }

    /// Adds all of `list` to an index that is empty or too small.
    #[cold]
    pub fn fill<T: Default>(&mut self, list: &List<T>, key: impl Fn(&T) -> u64) {
        let highest = list.iter().map(|(node, _)| node as usize).max().unwrap_or(0);
        if highest >= self.nodes {
            self.nodes = (highest + 1).next_power_of_two();
            self.buckets = Divisor::new(prime_above(self.nodes as u64));
            let places = 0..(self.nodes as u64 + self.buckets.value) as Node;
            self.links = places.map(|own| Links { previous: own, next: own }).collect();
        }
        debug_assert!((self.nodes..self.links.len()).all(|at| self.links[at].next as usize == at));
        let first = list.first().map_or(0, |(_, value)| key(value));
        let varying = list.iter().fold(0, |bits, (_, value)| bits | (key(value) ^ first));
        self.idle_bits = varying.trailing_zeros();
        list.iter().for_each(|(node, value)| self.link(key(value), node));
    }

    #[inline(always)]
    fn head(&self, key: u64) -> usize {
        self.nodes + self.buckets.remainder(key.rotate_right(self.idle_bits)) as usize
    }

    /// The nodes that may have `key`, oldest first.
    #[inline(always)]
    pub fn bucket(&self, key: u64) -> impl Iterator<Item = Node> {
        let mut cursor = self.head(key);
        std::iter::from_fn(move || {
            cursor = self.links.get(cursor)?.next as usize;
            (cursor < self.nodes).then_some(cursor as Node)
        })
    }

    #[inline(always)]
    fn link(&mut self, key: u64, node: Node) {
        let head = self.head(key);
        let links = &mut self.links[..];
        let previous = std::mem::replace(&mut links[head].previous, node);
        links[previous as usize].next = node;
        links[node as usize] = Links { previous, next: head as Node };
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
    fn remainders_are_exact() {
        let mut random = fastrand::Rng::with_seed(1);
        for by in (0..1000).map(|nth| 1 + (random.u64(..) >> (31 + nth % 33))).collect::<Vec<_>>() {
            let highest = u64::MAX / by * by;
            for of in [0, by - 1, by, highest - 1, highest, u64::MAX, random.u64(..)] {
                assert_eq!(Divisor::new(by).remainder(of), of % by, "{of} by {by}");
            }
        }
    }

    #[test]
    fn tags_that_count_up_have_a_bucket_each() {
        for step in [1, 1 << 20, 3 << 40, 1 << 54] {
            let (mut list, mut index) = (List::default(), Index::default());
            for count in 0..1000 {
                let (node, tag) = list.push();
                *tag = count * step;
                index.add(&list, node, |&tag| tag);
            }
            let is_alone = |(node, &tag)| index.bucket(tag).eq([node]);
            assert!(list.iter().all(is_alone), "in steps of {step}");
        }
    }
}

//! A list in arrival order, from whose middle values can be removed.

/// A place in a [`List`], until it is vacated.
pub type Node = u32;
const NONE: Node = Node::MAX;

#[derive(Clone, Copy)]
pub struct Links {
    pub previous: Node,
    pub next: Node,
}

/// A doubly linked list in one allocation.
///
/// Values are never moved in or out. A vacant node keeps what its last user left, for the next
/// one to write over only as much as it needs.
pub struct List<T> {
    nodes: Vec<(Links, T)>,
    first: Node,
    last: Node,
    /// The vacant nodes, chained through `next`.
    vacant: Node,
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self { nodes: Vec::new(), first: NONE, last: NONE, vacant: NONE }
    }
}

impl<T: Default> List<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first == NONE
    }

    #[inline(always)]
    pub fn has_only(&self, node: Node) -> bool {
        self.first == node && self.last == node
    }

    /// The value in a node, vacant or not.
    #[inline(always)]
    pub fn get(&self, node: Node) -> Option<&T> {
        Some(&self.nodes.get(node as usize)?.1)
    }

    /// The value in a node that [`push`](Self::push) has given.
    #[inline(always)]
    pub fn get_mut(&mut self, node: Node) -> &mut T {
        &mut self.nodes[node as usize].1
    }

    #[inline(always)]
    pub fn first(&self) -> Option<(Node, &T)> {
        Some((self.first, self.get(self.first)?))
    }

    /// Occupies a node at the end, whose value is for the caller to set.
    #[inline(always)]
    pub fn push(&mut self) -> (Node, &mut T) {
        if self.vacant == NONE {
            self.grow();
        }
        let (node, previous, nodes) = (self.vacant, self.last, &mut self.nodes[..]);
        match nodes.get_mut(previous as usize) {
            Some((last, _)) => last.next = node,
            None => self.first = node,
        }
        let (links, value) = &mut nodes[node as usize];
        (self.vacant, self.last) = (links.next, node);
        *links = Links { previous, next: NONE };
        (node, value)
    }

    #[cold]
    fn grow(&mut self) {
        self.vacant = self.nodes.len() as Node;
        self.nodes.push((Links { previous: NONE, next: NONE }, T::default()));
    }

    /// Vacates a node that is occupied. The caller takes from its value what must not stay.
    #[inline(always)]
    pub fn remove(&mut self, node: Node) -> &mut T {
        let nodes = &mut self.nodes[..];
        let Links { previous, next } = nodes[node as usize].0;
        match nodes.get_mut(previous as usize) {
            Some((before, _)) => before.next = next,
            None => self.first = next,
        }
        match nodes.get_mut(next as usize) {
            Some((after, _)) => after.previous = previous,
            None => self.last = previous,
        }
        let (links, value) = &mut nodes[node as usize];
        links.next = std::mem::replace(&mut self.vacant, node);
        value
    }

    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Node, &T)> {
        let mut cursor = self.first;
        std::iter::from_fn(move || {
            let (links, value) = self.nodes.get(cursor as usize)?;
            Some((std::mem::replace(&mut cursor, links.next), value))
        })
    }
}

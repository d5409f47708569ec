//! A list in arrival order, from whose middle values can be removed.

/// A place in a [`List`], until its value is removed.
pub type Node = u32;
pub const NONE: Node = Node::MAX;

#[derive(Clone, Copy)]
struct Links {
    previous: Node,
    next: Node,
}

/// A doubly linked list in one allocation.
pub struct List<T> {
    nodes: Vec<(Links, Option<T>)>,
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

impl<T> List<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first == NONE
    }

    #[inline(always)]
    pub fn get(&self, node: Node) -> Option<&T> {
        self.nodes.get(node as usize)?.1.as_ref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, node: Node) -> Option<&mut T> {
        self.nodes.get_mut(node as usize)?.1.as_mut()
    }

    #[inline(always)]
    pub fn first(&self) -> Option<(Node, &T)> {
        Some((self.first, self.get(self.first)?))
    }

    #[inline(always)]
    pub fn push(&mut self, value: T) -> Node {
        if self.vacant == NONE {
            self.grow();
        }
        let node = self.vacant;
        let (links, slot) = &mut self.nodes[node as usize];
        self.vacant = links.next;
        *links = Links { previous: self.last, next: NONE };
        // The slot is empty, so there is nothing to drop.
        std::mem::forget(slot.replace(value));
        match self.nodes.get_mut(self.last as usize) {
            Some((last, _)) => last.next = node,
            None => self.first = node,
        }
        self.last = node;
        node
    }

    #[cold]
    fn grow(&mut self) {
        self.vacant = self.nodes.len() as Node;
        self.nodes.push((Links { previous: NONE, next: NONE }, None));
    }

    #[inline(always)]
    pub fn remove(&mut self, node: Node) -> Option<T> {
        self.unlink(node)?.take()
    }

    /// Vacates a node, and returns its slot for the caller to empty.
    #[inline(always)]
    pub fn unlink(&mut self, node: Node) -> Option<&mut Option<T>> {
        let (links, Some(_)) = self.nodes.get_mut(node as usize)? else { return None };
        let Links { previous, next } = *links;
        links.next = std::mem::replace(&mut self.vacant, node);
        match self.nodes.get_mut(previous as usize) {
            Some((before, _)) => before.next = next,
            None => self.first = next,
        }
        match self.nodes.get_mut(next as usize) {
            Some((after, _)) => after.previous = previous,
            None => self.last = previous,
        }
        Some(&mut self.nodes[node as usize].1)
    }

    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Node, &T)> {
        let mut cursor = self.first;
        std::iter::from_fn(move || {
            let (links, value) = self.nodes.get(cursor as usize)?;
            Some((std::mem::replace(&mut cursor, links.next), value.as_ref()?))
        })
    }
}

//! A peer's *paths*: further queue pairs, for ports that one queue pair cannot fill.
//!
//! Either end may want them first. Each makes its own and sends their numbers, connects them once
//! it has the other's, and says so. They are made together, since mlx5 deals queue pairs out to a
//! bond's links in turn. Without them everything works, so none of this fails a connection.

use super::control::Note;
use super::queue::{self, Queue};
use super::stripes::Stripes;
use super::{Connected, Finished, Peer, State};
use crate::verbs::device::{MAX_PATHS, Partner, Role};
use crate::verbs::handles::PairHandle;
use std::sync::Once;
use ucs::slab::{Id, Slab};
use ucs::{Error, Result, log};

/// Twice the reads that a device may have under way.
const DEPTH: usize = 32;

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Unwanted,
    Making,
    /// Waiting for the peer's numbers.
    Made,
    Joining,
    Joined,
    /// Nothing more is posted to them, though the peer may still read through some.
    Lost,
}

#[derive(Default)]
pub struct Paths {
    stage: Stage,
    pub queues: Vec<Id>,
    /// The numbers of the peer's. There are none if it could not make them.
    partners: Option<Vec<u32>>,
    is_peer_ready: bool,
    /// How much has been read without them.
    bytes_without: usize,
    /// Those that have failed, and may write until they have been destroyed.
    dying: usize,
    pub stripes: Stripes,
    /// A drain waits for the stripes.
    pub owes_farewell: bool,
}

impl Paths {
    pub fn are_open(&self) -> bool {
        self.stage == Stage::Joined && self.is_peer_ready
    }

    /// Whether no stripe can still land.
    pub fn are_idle(&self, queues: &Slab<Queue>) -> bool {
        self.dying == 0 && self.loads(queues).all(|(load, _)| load == 0)
    }

    /// Takes them all out, to be destroyed.
    pub fn take_all(&mut self, queues: &mut Slab<Queue>) -> Vec<Queue> {
        self.stage = Stage::Lost;
        self.queues.drain(..).filter_map(|id| queues.remove(id)).collect()
    }

    fn lose(&mut self, why: &Error) {
        static WARNED: Once = Once::new();
        self.stage = Stage::Lost;
        WARNED.call_once(|| {
            log!(Warn, "long messages may use one queue pair, which is slower: {why}");
        });
    }

    pub fn pairs<'a>(&'a self, queues: &'a Slab<Queue>) -> impl Iterator<Item = &'a PairHandle> {
        self.queues.iter().filter_map(|&id| Some(&queues.get(id)?.pair))
    }

    /// Each of them, after how many requests it has under way.
    pub fn loads<'a>(&'a self, queues: &'a Slab<Queue>) -> impl Iterator<Item = (usize, Id)> {
        self.queues.iter().filter_map(|&id| Some((queues.get(id)?.under_way(), id)))
    }
}

impl Connected {
    pub(super) fn path_depth(&self) -> usize {
        DEPTH.min(self.depth)
    }

    fn paths_of(peers: &mut Slab<Peer>, id: Id) -> Option<&mut Paths> {
        let peer = peers.get_mut(id).filter(|peer| peer.state == State::Open)?;
        Some(peer.paths.get_or_insert_default())
    }

    /// Notes a read of `len` bytes from a peer that would have so many paths.
    pub(super) fn miss_paths(&mut self, id: Id, len: usize, offered: usize) {
        let Some(paths) = Self::paths_of(&mut self.peers, id) else { return };
        paths.bytes_without = paths.bytes_without.saturating_add(len);
        if paths.bytes_without >= self.options.bytes_before_paths {
            self.make_paths(id, offered);
        }
    }

    fn make_paths(&mut self, id: Id, offered: usize) {
        let (count, depth) = (offered.min(self.options.paths.into()), self.path_depth());
        let Some(paths) = Self::paths_of(&mut self.peers, id) else { return };
        if paths.stage != Stage::Unwanted || count < 2 {
            return;
        }
        paths.stage = Stage::Making;
        let station = self.inbox.station.clone();
        // A receive queue of its own, which stays empty, keeps it from the shared one.
        let make = move |_| station.queue_pair(Role::Connected, depth, 1);
        self.jobs.run(move || Finished::PathsMade(id, (0..count).map(make).collect()));
    }

    pub(super) fn offer_paths(&mut self, id: Id, made: Result<Vec<PairHandle>>) {
        let Some(paths) = Self::paths_of(&mut self.peers, id) else {
            return self.jobs.discard(made);
        };
        match made {
            Ok(pairs) => {
                let adopt = |pair| queue::adopt(&mut self.queues, Queue::path(pair, id));
                (paths.queues, paths.stage) = (pairs.into_iter().map(adopt).collect(), Stage::Made);
            }
            Err(why) => paths.lose(&why),
        }
        self.control.tell(id, Note::Paths);
        self.join_paths(id);
    }

    pub(super) fn hear_of_paths(&mut self, id: Id, partners: Vec<u32>) {
        let offered = partners.len();
        if let Some(paths) = Self::paths_of(&mut self.peers, id) {
            paths.partners.get_or_insert(partners);
            self.make_paths(id, offered);
            self.join_paths(id);
        }
    }

    /// Connects them, if both ends have made theirs.
    fn join_paths(&mut self, id: Id) {
        let Some(main) = self.partner(id) else { return };
        let Some(paths) = Self::paths_of(&mut self.peers, id) else { return };
        let (Stage::Made, Some(partners)) = (paths.stage, &paths.partners) else { return };
        if partners.len() != paths.queues.len() {
            return self.jobs.discard(paths.take_all(&mut self.queues));
        }
        let partners = partners.iter().zip(flow_labels(main.sequence));
        let partners = partners.map(|(&queue, flow_label)| Partner { queue, flow_label, ..main });
        let ends = Vec::from_iter(paths.pairs(&self.queues).cloned().zip(partners));
        paths.stage = Stage::Joining;
        let join = |(pair, partner): (PairHandle, _)| pair.connect(partner);
        self.jobs.run(move || Finished::PathsJoined(id, ends.into_iter().try_for_each(join)));
    }

    pub(super) fn note_paths_joined(&mut self, id: Id, joined: Result<()>) {
        let Some(paths) = Self::paths_of(&mut self.peers, id) else { return };
        match joined {
            Ok(()) if paths.stage == Stage::Lost => {}
            Ok(()) => {
                paths.stage = Stage::Joined;
                self.control.tell(id, Note::PathsReady);
            }
            Err(why) => {
                paths.lose(&why);
                self.jobs.discard(paths.take_all(&mut self.queues));
            }
        }
    }

    pub(super) fn note_paths_ready(&mut self, id: Id) {
        if let Some(paths) = Self::paths_of(&mut self.peers, id) {
            paths.is_peer_ready = true;
        }
    }

    /// Destroys one that has failed, since not every failure flushes its requests.
    pub(super) fn lose_path(&mut self, id: Id, path: Id, why: &Error) {
        let peer = self.peers.get_mut(id).filter(|peer| peer.state != State::Ending);
        let Some(Peer { paths: Some(paths), .. }) = peer else { return };
        let Some(queue) = self.queues.remove(path) else { return };
        paths.lose(why);
        paths.queues.retain(|&other| other != path);
        paths.dying += 1;
        self.jobs.run(move || {
            let budget = queue.under_way();
            drop(queue);
            Finished::PathDestroyed(id, budget)
        });
    }

    pub(super) fn bury_path(&mut self, id: Id, budget: usize) {
        self.budget += budget;
        if let Some(Peer { paths: Some(paths), .. }) = self.peers.get_mut(id) {
            paths.dying -= 1;
            self.mark_dirty(id);
        }
    }
}

/// Their 14 bits become UDP ports, by which bonds and switches choose links. Neighbouring ports are
/// likelier to get different ones than random ports are.
fn flow_labels(seed: u32) -> impl Iterator<Item = u32> {
    const RUN: u32 = MAX_PATHS as u32;
    RUN * (1 + seed % ((1 << 14) / RUN - 1))..
}

//! Sending a message while it is being packed, with no lock held around the packing.

use super::{Class, Id, Request, Started, Worker};
use crate::engine::Supply;
use ucs::Result;

/// A message whose bytes the caller's code makes, in order.
pub trait Packer {
    /// How many bytes are still to come.
    fn left(&self) -> usize;

    /// At least one of them, and about `wanted`. They end between two elements.
    fn pack(&mut self, wanted: usize) -> Result<Vec<u8>>;
}

impl Worker {
    /// The `piece` for [`send_packing`](Self::send_packing), if that pays for `len` bytes.
    pub fn piece_len(&self, endpoint: Id, len: usize) -> Option<usize> {
        self.enter().ok()?.engine.piece_len(endpoint, len)
    }

    /// Sends a tagged or a synchronous message. It is all packed when this returns, and `packer` has
    /// been dropped before the request can complete. A failure after the first piece fails the endpoint.
    pub fn send_packing(
        &self,
        endpoint: Id,
        (class, tag): (Class, u64),
        (mut packer, piece): (impl Packer, usize),
        request: Request,
    ) -> Started {
        let message = (class, tag, packer.left());
        let begin =
            |first| self.change(|it| it.begin_packing(endpoint, message, first, request))?;
        let supply = match packer.pack(piece).and_then(begin) {
            Ok(supply) => supply,
            Err(error) => return Started::Finished(request, error.into()),
        };
        let mut result = Ok(());
        while result.is_ok() && packer.left() > 0 && supply.is_wanted() {
            result = packer.pack(piece).and_then(|piece| self.hand_in(&supply, piece));
        }
        drop(packer);
        self.start(endpoint, request, |engine, _| {
            engine.end_packing(supply, result.err());
            Ok(())
        })
    }

    /// Polls too, for the peer's answer and its credit, unless that would rob a sleeper of its wake-up.
    fn hand_in(&self, supply: &Supply, piece: Vec<u8>) -> Result<()> {
        let mut core = self.enter()?;
        supply.add(piece);
        if self.is_polled(&core) {
            self.deputy.note_activity();
            core.is_primed = false;
            core.has_news |= core.engine.poll() > 0;
        } else {
            core.catch_up();
        }
        Ok(())
    }
}

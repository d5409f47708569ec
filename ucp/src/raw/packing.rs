//! Sending a message while it is being packed, with no lock held around the packing.

use super::{Class, Delivery, Id, Packer, Request, Started, Worker};
use crate::engine::{Engine, Feeder, MAX_BUFFERED, Supply};
use ucs::{Error, Result};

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
        delivery: Delivery,
        (mut packer, piece): (impl Packer, usize),
        request: Request,
    ) -> Started {
        let message = (class, tag, packer.left());
        let begin = |engine: &mut Engine, first| {
            let supply = engine.begin_packing(endpoint, message, delivery, request);
            supply.inspect(|supply| supply.add(first))
        };
        let supply =
            match packer.pack(piece).and_then(|first| self.change(|it| begin(it, first))?) {
                Ok(supply) => supply,
                Err(error) => return Started::Finished(request, error.into()),
            };
        let mut result = Ok(());
        while result.is_ok() && packer.left() > 0 && supply.is_wanted() {
            result = packer.pack(piece).and_then(|piece| self.hand_in(&supply, piece));
        }
        drop(packer);
        self.start(endpoint, request, |engine, _| {
            let completion = engine.end_packing(&supply, result.err());
            engine.state.hub.events.extend(completion);
            Ok(())
        })
    }

    /// Whether `len` bytes are for [`send_feeding`](Self::send_feeding), which makes a rendezvous.
    pub fn would_feed(&self, endpoint: Id, len: usize, delivery: Delivery) -> bool {
        len > MAX_BUFFERED
            && self.enter().is_ok_and(|mut core| !core.engine.may_be_eager(endpoint, len, delivery))
    }

    /// Sends a message that only progress packs, as the peer takes it. Any failure to pack fails
    /// the endpoint.
    pub fn send_feeding(
        &self,
        endpoint: Id,
        label: (Class, u64),
        packer: Box<dyn Packer + Send>,
        request: Request,
    ) -> Started {
        let mut packer = Some(packer);
        self.start(endpoint, request, |it, _| {
            it.begin_feeding(endpoint, label, &mut packer, request)
        })
    }

    /// A send that has ended completes here, in its event's place, ahead of a close or an error callback.
    pub(super) fn feed(&self, mut feeder: Box<Feeder>) {
        let packed = feeder.pack();
        if let Ok(Some(piece)) = packed {
            let hand_in = |engine: &mut Engine| {
                feeder.supply.add(piece);
                if feeder.has_more() { engine.park(feeder) } else { Some(feeder) }
            };
            let Ok(Some(mut unparked)) = self.change(hand_in) else { return };
            return self.end_feeding(&mut unparked, None);
        }
        self.end_feeding(&mut feeder, packed.err());
    }

    fn end_feeding(&self, feeder: &mut Feeder, failed: Option<Error>) {
        feeder.finish();
        if let Ok(Some(completion)) = self.change(|it| it.end_packing(&feeder.supply, failed)) {
            self.deliver(completion);
        }
    }

    /// Polls too, for the peer's answer and its credit, unless that would rob a sleeper of its wake-up.
    fn hand_in(&self, supply: &Supply, piece: Vec<u8>) -> Result<()> {
        let mut core = self.enter()?;
        supply.add(piece);
        if self.is_polled(&core) {
            self.deputy.note_activity();
            core.is_primed = false;
            core.has_news |= core.engine.poll_undelivered() > 0;
        } else {
            core.catch_up();
        }
        Ok(())
    }
}

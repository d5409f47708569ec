//! The sender's side of a shared copy.

use super::{FAILED, Invitation, Key, MAX_CHUNK, PIECE, Slot, label};
use crate::Message;
use crate::shm::mapped::Mapped;
use crate::shm::ring::{Memory, Writer, max_body};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, Release};
use ucs::Span;
use ucs::slab::{Id, Slab};

/// The longest buffer that goes in pieces.
const MAX_IN_PIECES: usize = 512 << 10;

/// The buffers that this side is sending, and its invitations to help with them.
#[derive(Default)]
pub struct Helper {
    pub exposed: Slab<Span<'static>>,
    invitations: VecDeque<Invitation>,
}

impl Helper {
    pub fn is_idle(&self) -> bool {
        self.invitations.is_empty()
    }

    /// Between far cores, pieces are quicker only for a lone buffer. Of several, each core copies
    /// whole ones, and no line has to cross. Between near ones that depends on the
    /// processor. At an unknown distance none are offered.
    pub fn key(&self, exposure: Id, ring: &Writer<Mapped>) -> Key {
        let pieces_pay = match ring.distance.is_far() {
            true => self.exposed.len() == 1,
            false => ring.distance.can_tell() && ring.tactics.sends_pieces_near,
        };
        let fits = self.exposed.get(exposure).is_some_and(|it| it.len() <= MAX_IN_PIECES);
        Key { exposure: exposure.0, offers_pieces: pieces_pay && fits }
    }

    pub fn accept(&mut self, invitation: Invitation, ring: &mut Writer<Mapped>) {
        if self.is_idle() {
            // The receiver has just written this word, and there may be no other traffic to judge by.
            let slot = Slot::of(&ring.memory, invitation.slot());
            ring.distance.watch(0, true, || slot.unclaimed.load(Relaxed));
        }
        self.invitations.retain(|older| older.slot() != invitation.slot());
        self.invitations.push_back(invitation);
    }

    /// Claims one chunk, and sends it as a piece or hands it to `write` with its place in the
    /// receiver. Says whether there was one, and room for it.
    pub fn write_chunk(
        &mut self,
        ring: &mut Writer<Mapped>,
        write: impl FnOnce(Span<'_>, u64) -> bool,
    ) -> bool {
        while let at = self.invitations.iter().position(Invitation::suits_sender).unwrap_or(0)
            && let Some(&invitation) = self.invitations.get(at)
        {
            let in_pieces = invitation.wants_pieces();
            let most = if in_pieces { max_body(ring.memory.capacity()) } else { MAX_CHUNK };
            let size = most.min(invitation.chunk_size as usize);
            // The receiver waits for whatever is claimed, so room comes first.
            if in_pieces && !ring.has_room_for(size) {
                return false;
            }
            let Some((index, chunk)) = self.claim(&invitation, size, &ring.memory) else {
                self.invitations.remove(at);
                continue;
            };
            if in_pieces {
                let word = label(invitation.slot(), invitation.generation, index);
                return ring.write(&Message::new(PIECE, word, &[], chunk));
            }
            let slot = Slot::of(&ring.memory, invitation.slot());
            if !write(chunk, invitation.target.wrapping_add(u64::from(index) * size as u64)) {
                slot.written.fetch_or(FAILED, Relaxed);
                self.invitations.clear();
            }
            slot.written.fetch_add(1, Release);
            return true;
        }
        false
    }

    /// The last chunk that is left, with its index.
    fn claim(
        &self,
        invitation: &Invitation,
        size: usize,
        ring: &Mapped,
    ) -> Option<(u32, Span<'static>)> {
        let all = self.exposed.get(Id(invitation.exposure))?;
        let source = Some(all.skip(invitation.offset as usize).take(invitation.len as usize))
            .filter(|source| source.len() as u64 == invitation.len)?;
        let slot = Slot::of(ring, invitation.slot());
        let index = slot.claim(invitation.generation, |left| left.back -= 1)?.ok()?.back - 1;
        Some((index, source.skip(index as usize * size).take(size)))
    }
}

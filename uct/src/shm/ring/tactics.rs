//! How each design of processor best moves a ring's lines. None of it changes what a ring carries.

use super::LINE;
use ucs::processor::Design;

/// How and when the lines for the answer to a lone message are won.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Win {
    /// By a prefetch, once the message is delivered.
    HintAfter,
    /// By a store, which holds up all later ones.
    StoreAfter,
    /// By a store, before it is delivered.
    StoreBefore,
}

/// Each is taken where it was measured to pay.
#[derive(Clone, Copy)]
pub struct Tactics {
    /// Lines are won by stores, since the hint leaves alone one that both cores hold.
    pub wins_by_store: bool,
    /// That holds only for the lines of a long record, which the reader has run ahead into.
    pub wins_long_by_store: bool,
    /// How many lines of the next lone record an idle poll wins.
    pub lines_a_turn: u8,
    /// The reader fetches a run's lines together. Elsewhere that takes them from the writer.
    pub fetches_runs: bool,
    /// The reader fetches a body that it leaves in the ring for later. On Zen 4 that gains nothing.
    pub fetches_loans: bool,
    /// Even the first piece of a long transfer is written as in a burst, into lines that are not won.
    pub bursts_pieces: bool,
    /// To a near reader, the writer's part of a shared copy is quicker through the ring.
    pub sends_pieces_near: bool,
    /// To a far reader, larger records than this go past the caches in a burst.
    pub streams_above: u16,
    /// The same for a lone record, whose lines can be won beforehand.
    pub streams_lone_above: u16,
}

impl Tactics {
    pub fn of(design: Design) -> Self {
        const fn record_of(len: usize) -> u16 {
            (LINE + len) as u16
        }
        let usual = Self {
            wins_by_store: false,
            wins_long_by_store: false,
            lines_a_turn: 8,
            fetches_runs: design.is_amd(),
            fetches_loans: false,
            bursts_pieces: false,
            sends_pieces_near: true,
            streams_above: record_of(2048),
            streams_lone_above: record_of(8192),
        };
        match design {
            Design::EarlyZen => Self {
                wins_long_by_store: true,
                sends_pieces_near: false,
                streams_above: record_of(768),
                streams_lone_above: record_of(768),
                ..usual
            },
            Design::Zen4 => {
                Self { wins_by_store: true, lines_a_turn: 128, sends_pieces_near: false, ..usual }
            }
            Design::Zen5 => Self { fetches_loans: true, bursts_pieces: true, ..usual },
            Design::Zen3 | Design::Other => usual,
        }
    }
}

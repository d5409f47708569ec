//! Which protocol carries which sizes: the lower envelope of their linear costs.

use super::Delivery;
use std::fmt;
use ucs::settings::{ByReach, RendezvousScheme, Size, Values};
use uct::{Capabilities, Cost};

/// An eager message may have to be buffered and copied again, in nanoseconds a byte.
const BUFFERING_RISK: f64 = 0.02;
/// Unless the user says otherwise, no more than this is buffered for one message.
const MAX_EAGER: usize = 256 << 10;
/// From here on a `get` is used even if it costs more, since it needs no help from the sender.
const MAX_PUSHED: usize = 512 << 10;

/// Of many `get`s, the cores take whole ones in turn: one call each, where a lone one costs four.
const BULK_GAIN: usize = 4;

/// How a message travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// At once, to be buffered if no receive is posted.
    Eager,
    /// After matching, read by the receiver from the sender's memory.
    RendezvousGet,
    /// After matching, as messages.
    RendezvousMessages,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Eager => "eager",
            Self::RendezvousGet => "rendezvous by get",
            Self::RendezvousMessages => "rendezvous by messages",
        })
    }
}

/// The sizes at which one transport changes protocol.
#[derive(Clone, Copy, Debug, Default)]
pub struct Thresholds {
    pub rendezvous: usize,
    /// The same, for a [prompt](Delivery::Prompt) send.
    pub prompt_rendezvous: usize,
    is_network: bool,
    pub get: usize,
    /// The same, while other transfers are under way on the endpoint.
    pub get_in_bulk: usize,
}

/// The size from which `later` costs less than `sooner`, in whole KiB.
fn crossing(sooner: Cost, later: Cost) -> usize {
    match sooner.per_byte - later.per_byte {
        gain if gain > 0.0 => ((later.fixed - sooner.fixed) / gain) as usize & !1023,
        _ => usize::MAX,
    }
}

impl Thresholds {
    pub fn new(capabilities: &Capabilities, is_network: bool, settings: &Values) -> Self {
        let send = capabilities.send;
        let eager = Cost { per_byte: send.per_byte + BUFFERING_RISK, ..send };
        let by_messages = Cost { fixed: 3.0 * send.fixed, ..send };
        let by_get =
            capabilities.get.map(|get| Cost { fixed: 2.0 * send.fixed + get.fixed, ..get });
        let (get, get_beats_eager) = match (by_get, settings.rendezvous_scheme) {
            (None, _) | (_, RendezvousScheme::Messages) => (usize::MAX, usize::MAX),
            (Some(by_get), RendezvousScheme::Get) => (0, crossing(eager, by_get)),
            (Some(by_get), _) => {
                (crossing(by_messages, by_get).min(MAX_PUSHED), crossing(eager, by_get))
            }
        };
        // Messages that fit one send stay eager, since MPI programs rely on that much buffering.
        let cheapest = crossing(eager, by_messages).min(get_beats_eager);
        let cheapest = cheapest.clamp(uct::MIN_MESSAGE, MAX_EAGER);
        let ByReach { intra, inter } = settings.rendezvous_threshold;
        let pinned = if is_network { inter } else { intra }.0.map(|Size(size)| size);
        let get_in_bulk = if get < MAX_PUSHED { get / BULK_GAIN } else { get };
        let prompt_rendezvous = pinned.unwrap_or(cheapest.max(settings.prompt_threshold.0));
        let rendezvous = pinned.unwrap_or(cheapest);
        Self { rendezvous, prompt_rendezvous, is_network, get, get_in_bulk }
    }

    #[inline]
    pub fn is_eager(&self, len: usize, delivery: Delivery) -> bool {
        match delivery {
            Delivery::BySize => len < self.rendezvous,
            Delivery::PromptNearby if self.is_network => len < self.rendezvous,
            Delivery::Prompt | Delivery::PromptNearby => len < self.prompt_rendezvous,
            forced => forced == Delivery::Eager,
        }
    }

    /// Each protocol in use for a lone message, with the size from which it is.
    pub fn table(self) -> Vec<(usize, Protocol)> {
        let get = self.get.max(self.rendezvous);
        let rows = [
            (0..self.rendezvous, Protocol::Eager),
            (self.rendezvous..get, Protocol::RendezvousMessages),
            (get..usize::MAX, Protocol::RendezvousGet),
        ];
        rows.into_iter()
            .filter(|(sizes, _)| !sizes.is_empty())
            .map(|(sizes, how)| (sizes.start, how))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{Protocol::*, *};

    fn table(get: Option<Cost>, pins: &[(&str, &str)]) -> Vec<(usize, Protocol)> {
        thresholds(get, pins).table()
    }

    fn thresholds(get: Option<Cost>, pins: &[(&str, &str)]) -> Thresholds {
        let send = Cost { fixed: 1000.0, per_byte: 0.23 };
        let capabilities =
            Capabilities { max_message: 0, max_divisible: 0, send, get, always_poll: false };
        let mut settings = ucs::Settings::default();
        for (name, value) in pins {
            settings.set(name, value).unwrap();
        }
        Thresholds::new(&capabilities, true, settings.values())
    }

    #[test]
    fn in_bulk_a_get_pays_sooner_if_it_ever_does() {
        let get = Some(Cost { fixed: 10_000.0, per_byte: 0.125 });
        let Thresholds { get: lone, get_in_bulk, .. } = thresholds(get, &[]);
        assert_eq!((lone, get_in_bulk), (83 << 10, (83 << 10) / 4));
        assert_eq!(thresholds(get, &[("RNDV_SCHEME", "am")]).get_in_bulk, usize::MAX);
        assert_eq!(
            thresholds(get.map(|get| Cost { per_byte: 1.0, ..get }), &[]).get_in_bulk,
            512 << 10
        );
    }

    #[test]
    fn a_prompt_send_is_eager_for_longer_unless_the_threshold_is_pinned() {
        let get = Some(Cost { fixed: 3000.0, per_byte: 0.125 });
        let pins = [("RNDV_SCHEME", "auto"), ("RNDV_SEND_NBR_THRESH", "0"), ("RNDV_THRESH", "1k")];
        let found = pins.map(|pin| thresholds(get, &[pin]).prompt_rendezvous);
        assert_eq!(found, [256 << 10, 31 << 10, 1 << 10]);
    }

    #[test]
    fn the_cheapest_protocol_wins_unless_one_is_pinned() {
        let get = Some(Cost { fixed: 3000.0, per_byte: 0.125 });
        assert_eq!(table(get, &[]), [(0, Eager), (31 << 10, RendezvousGet)]);
        assert_eq!(table(None, &[])[1].1, RendezvousMessages);
        assert_eq!(
            table(get, &[("RNDV_THRESH", "0"), ("RNDV_SCHEME", "am")]),
            [(0, RendezvousMessages)]
        );
        assert_eq!(table(get, &[("RNDV_THRESH", "intra:0,inter:inf")]), [(0, Eager)]);
    }
}

//! The keys by which this process's devices reach a peer's region.

use uct::MAX_DEVICE_KEY;

/// `rc`, `dc` and `efa`.
const DEVICES: usize = 3;

/// They lie inside the remote key, so that a program with many of those misses the cache once.
#[derive(Default)]
pub struct DeviceKeys([Slot; DEVICES]);

/// A vacant one is of transport zero, which there is none of.
#[derive(Default)]
struct Slot {
    transport: u8,
    len: u8,
    bytes: [u8; MAX_DEVICE_KEY],
}

impl DeviceKeys {
    /// No device makes a key that does not fit. The accesses of such a one would go by message.
    pub fn new<'a>(keys: impl Iterator<Item = (u8, &'a [u8])>) -> Self {
        let mut slots = Self::default();
        let fitting =
            keys.filter(|&(transport, key)| transport != 0 && key.len() <= MAX_DEVICE_KEY);
        for (slot, (transport, key)) in slots.0.iter_mut().zip(fitting) {
            (slot.transport, slot.len) = (transport, key.len() as u8);
            slot.bytes[..key.len()].copy_from_slice(key);
        }
        slots
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0[0].transport == 0
    }

    #[inline(always)]
    pub fn get(&self, transport: u8) -> Option<&[u8]> {
        let slot = self.0.iter().find(|slot| slot.transport == transport)?;
        slot.bytes.get(..slot.len.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_is_too_long_is_left_out_and_the_others_are_found() {
        let (longest, too_long) = ([1; MAX_DEVICE_KEY], [2; MAX_DEVICE_KEY + 1]);
        let given = [(3, &too_long[..]), (5, b"dc"), (6, &longest)];
        let keys = DeviceKeys::new(given.into_iter());
        assert_eq!(given.map(|(id, _)| keys.get(id)), [None, Some(&b"dc"[..]), Some(&longest)]);
        assert!(!keys.is_empty() && DeviceKeys::new(given.into_iter().take(1)).is_empty());
    }
}

//! The data pointer that a handler is given, which also stands for its active message.
//!
//! A handler may receive or release the data and go on reading the header. So a message that is
//! given up while its handler runs is released only when that returns.

use std::mem::ManuallyDrop;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering::*};
use ucp::raw::{ActiveMessage, Worker};
use ucs::{Result, bail};

/// A message's own data is aligned to this.
const NATURAL_ALIGNMENT: usize = 16;

/// A message, with a copy of its data that is aligned further. A pointer to this precedes the copy.
struct Realigned {
    message: ActiveMessage,
    storage: Vec<u8>,
}

/// One worker's descriptors.
pub struct Descriptors {
    alignment: usize,
    /// The descriptor whose handler is running, until it is given up.
    current: AtomicPtr<u8>,
}

impl Descriptors {
    pub fn new(alignment: usize) -> Result<Self> {
        if !alignment.is_power_of_two() {
            bail!(InvalidInput, "am_alignment must be a power of two, not {alignment}");
        }
        Ok(Self { alignment, current: AtomicPtr::default() })
    }

    /// Whether the caller has asked for any alignment.
    pub fn aligns(&self) -> bool {
        self.alignment > 1
    }

    /// Runs `handler` on a message's descriptor. It returns whether it keeps that.
    /// If not, the message comes back, to be released.
    #[inline(always)]
    pub fn lend(
        &self,
        worker: &Worker,
        message: ActiveMessage,
        handler: impl FnOnce(*mut u8) -> bool,
    ) -> Option<ActiveMessage> {
        let descriptor = match self.alignment {
            ..=NATURAL_ALIGNMENT => message.into_raw(),
            _ => self.realign(message),
        };
        // Handlers run on one thread at a time, but one may call progress.
        let outer = self.current.load(Relaxed);
        self.current.store(descriptor.as_ptr(), Relaxed);
        let is_kept = handler(descriptor.as_ptr());
        if is_kept && self.replace_current(worker, descriptor, outer) {
            return None;
        }
        self.current.store(outer, Relaxed);
        // SAFETY: the caller has no more use for it, and nobody else releases it.
        Some(unsafe { self.reclaim(descriptor) })
    }

    /// Returns whether `expected` was the current one.
    #[inline(always)]
    fn replace_current(&self, worker: &Worker, expected: NonNull<u8>, new: *mut u8) -> bool {
        if worker.is_shared() {
            return self.current.compare_exchange(expected.as_ptr(), new, AcqRel, Acquire).is_ok();
        }
        let is_current = self.current.load(Relaxed) == expected.as_ptr();
        if is_current {
            self.current.store(new, Relaxed);
        }
        is_current
    }

    #[cold]
    fn realign(&self, message: ActiveMessage) -> NonNull<u8> {
        let (data, link) = (message.data().unwrap_or_default(), size_of::<usize>());
        let mut storage = vec![0; link + self.alignment + data.len()];
        let offset = link + storage[link..].as_ptr().align_offset(self.alignment);
        storage[offset..][..data.len()].copy_from_slice(data);
        let whole = Box::into_raw(Box::new(Realigned { message, storage }));
        // SAFETY: the storage has room for the pointer before the offset.
        unsafe {
            let descriptor = NonNull::new_unchecked((*whole).storage.as_mut_ptr().add(offset));
            descriptor.cast::<*mut Realigned>().sub(1).write(whole);
            descriptor
        }
    }

    #[inline(always)]
    unsafe fn reclaim(&self, descriptor: NonNull<u8>) -> ActiveMessage {
        // SAFETY: this undoes what `lend` did.
        unsafe {
            match self.alignment {
                ..=NATURAL_ALIGNMENT => ActiveMessage::from_raw(descriptor),
                _ => Box::from_raw(descriptor.cast::<*mut Realigned>().sub(1).read()).message,
            }
        }
    }

    /// Lets `last_use` have the message, and releases it.
    ///
    /// # Safety
    /// `descriptor` must have been lent by this worker, and not given up since.
    pub unsafe fn give_up<T>(
        &self,
        worker: &Worker,
        descriptor: NonNull<u8>,
        last_use: impl FnOnce(&mut ActiveMessage) -> T,
    ) -> T {
        // SAFETY: the caller's promise.
        unsafe {
            let value = match self.alignment {
                ..=NATURAL_ALIGNMENT => {
                    last_use(&mut ManuallyDrop::new(ActiveMessage::from_raw(descriptor)))
                }
                _ => last_use(&mut (*descriptor.cast::<*mut Realigned>().sub(1).read()).message),
            };
            if !self.replace_current(worker, descriptor, null_mut()) {
                worker.release_active(self.reclaim(descriptor));
            }
            value
        }
    }
}

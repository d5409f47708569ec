//! Generic datatypes, which the caller's functions pack and unpack.
//!
//! The async thread must never run those. So data is packed by the call that sends it, and unpacked
//! by progress from a buffer of the message's size.

use crate::abi::*;
use std::cell::{Cell, RefCell, UnsafeCell};
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::rc::Rc;
use ucp::raw::{Buffer, Outcome, Packer};
use ucs::{ErrorKind, Result, Span, SpanMut, bail, error};

/// A receive of up to this size has its buffer before its message comes, which then need not wait.
const RESERVED_EARLY: usize = 16 << 10;

#[derive(Clone, Copy)]
#[repr(align(8))]
pub struct Generic {
    pub ops: ucp_generic_dt_ops_t,
    pub context: *mut c_void,
}

#[inline(always)]
fn needed<F>(function: Option<F>, name: &str) -> Result<F> {
    function.ok_or_else(|| error!(InvalidInput, "the generic datatype has no {name} function"))
}

/// One pass over generic data, from its start to its finish. It has its own copies of the
/// functions, since the type may be destroyed meanwhile.
struct Pass {
    state: *mut c_void,
    finish: Option<unsafe extern "C" fn(*mut c_void)>,
}

impl Pass {
    /// Takes what a start function has returned, and also gives the packed size.
    #[inline(always)]
    fn new(ops: &ucp_generic_dt_ops_t, state: *mut c_void) -> Result<(Self, usize)> {
        let pass = Self { state, finish: ops.finish };
        // SAFETY: the caller's function, on the state that its start gave.
        Ok((pass, unsafe { needed(ops.packed_size, "packed_size")?(state) }))
    }

    #[inline(always)]
    fn finish(&mut self) {
        // SAFETY: the caller's function, once, on the state that its start gave.
        self.finish.take().into_iter().for_each(|finish| unsafe { finish(self.state) });
    }
}

impl Drop for Pass {
    #[inline(always)]
    fn drop(&mut self) {
        self.finish();
    }
}

/// A send from generic data.
pub struct Packing {
    pass: Pass,
    pack: Option<unsafe extern "C" fn(*mut c_void, usize, *mut c_void, usize) -> usize>,
    done: usize,
    size: usize,
}

impl Packing {
    /// # Safety
    /// The elements must stay valid for as long as it lives.
    #[inline(always)]
    pub unsafe fn start(generic: Generic, start: *const c_void, count: usize) -> Result<Self> {
        let Generic { ops, context } = generic;
        // SAFETY: the caller's function, on the caller's data.
        let state = unsafe { needed(ops.start_pack, "start_pack")?(context, start, count) };
        Pass::new(&ops, state).map(|(pass, size)| Self { pass, pack: ops.pack, done: 0, size })
    }

    /// Packs all that is left if it fits `room`, and returns how much it has packed. Otherwise it
    /// stops once that is half full, since UCX never offers a datatype a sliver.
    #[inline(always)]
    fn fill(&mut self, room: SpanMut<'_>) -> Result<usize> {
        let (pack, before) = (needed(self.pack, "pack")?, self.done);
        let (takes_all, mut room) = (room.len() >= self.left(), room.take(self.left()));
        let enough = if takes_all { 0 } else { room.len() / 2 };
        while room.len() > enough {
            // SAFETY: the caller's function fills as much of the room as it says.
            match unsafe { pack(self.pass.state, self.done, room.as_ptr().cast(), room.len()) } {
                0 if !takes_all => break,
                len if (1..=room.len()).contains(&len) => {
                    (self.done, room) = (self.done + len, room.skip(len));
                }
                len => bail!(
                    InvalidInput,
                    "a datatype packed {len} bytes into room for {}",
                    room.len()
                ),
            }
        }
        Ok(self.done - before)
    }

    /// Packs all that is left, which must fit `room`.
    #[inline(always)]
    pub fn pack_rest<'a>(&mut self, room: &'a mut [MaybeUninit<u8>]) -> Result<Span<'a>> {
        let room = SpanMut::from(room);
        self.fill(room).map(|len| room.as_span().take(len))
    }

    pub fn into_buffer(mut self) -> Result<Buffer> {
        self.pack_up_to(self.left()).map(Buffer::owned)
    }

    fn pack_up_to(&mut self, most: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if bytes.try_reserve_exact(most).is_err() {
            bail!(OutOfMemory, "cannot allocate {most} bytes to pack a datatype into");
        }
        let len = self.fill(SpanMut::from(bytes.spare_capacity_mut()).take(most))?;
        // SAFETY: that many have been written.
        unsafe { bytes.set_len(len) };
        Ok(bytes)
    }
}

impl Packer for Packing {
    #[inline(always)]
    fn left(&self) -> usize {
        self.size - self.done
    }

    fn pack(&mut self, wanted: usize) -> Result<Vec<u8>> {
        match self.pack_up_to(wanted.min(self.left()))? {
            // An element is longer than that.
            piece if piece.is_empty() => self.pack_up_to(self.left()),
            piece => Ok(piece),
        }
    }
}

/// A receive into generic data, with the packed bytes as they arrive.
pub struct Unpacking {
    pass: Pass,
    unpack: unsafe extern "C" fn(*mut c_void, usize, *const c_void, usize) -> ucs_status_t,
    /// How much has been handed to `unpack`, and its first failure.
    done: Cell<usize>,
    status: Cell<ucs_status_t>,
    packed: UnsafeCell<Vec<u8>>,
}

/// Those that have ended. Freeing a window's buffers would have malloc give their pages back.
struct Spares {
    /// Each with the capacity of its buffer.
    all: Vec<(Rc<Unpacking>, usize)>,
    bytes: usize,
}

thread_local! {
    static SPARES: RefCell<Spares> = const { RefCell::new(Spares { all: Vec::new(), bytes: 0 }) };
}

impl Spares {
    const MAX_COUNT: usize = 256;
    const MAX_BYTES: usize = 4 << 20;

    /// Puts `new` in a spare's place, and gives it that one's buffer.
    #[inline(always)]
    fn house(new: Unpacking) -> Rc<Unpacking> {
        let Ok(Some(mut spare)) = SPARES.try_with(|spares| spares.borrow_mut().take()) else {
            return Rc::new(new);
        };
        let Some(place) = Rc::get_mut(&mut spare) else { return Rc::new(new) };
        *place = Unpacking { packed: std::mem::take(&mut place.packed), ..new };
        spare
    }

    #[inline(always)]
    fn take(&mut self) -> Option<Rc<Unpacking>> {
        let (spare, capacity) = self.all.pop()?;
        self.bytes -= capacity;
        Some(spare)
    }

    #[inline(always)]
    fn keep(&mut self, spare: Rc<Unpacking>, capacity: usize) {
        if self.all.len() < Self::MAX_COUNT && self.bytes + capacity <= Self::MAX_BYTES {
            self.bytes += capacity;
            self.all.push((spare, capacity));
        }
    }
}

impl Unpacking {
    /// Also returns where to receive.
    ///
    /// # Safety
    /// The elements must stay valid for as long as it lives, and it must outlive the receive.
    #[inline(always)]
    pub unsafe fn start(
        Generic { ops, context }: Generic,
        start: *const c_void,
        count: usize,
    ) -> Result<(Buffer, Rc<Self>)> {
        let (unpack, begin) =
            (needed(ops.unpack, "unpack")?, needed(ops.start_unpack, "start_unpack")?);
        // SAFETY: the caller's function, on the caller's data.
        let (pass, limit) = Pass::new(&ops, unsafe { begin(context, start.cast_mut(), count) })?;
        let (done, status, packed) = Default::default();
        let this = Spares::house(Self { pass, unpack, done, status, packed });
        // SAFETY: nothing else knows of the vector, which stays in place. Only what is received is read.
        let buffer = unsafe {
            let packed = &mut *this.packed.get();
            let is_early = limit <= RESERVED_EARLY.max(packed.capacity());
            match is_early && packed.try_reserve_exact(limit).is_ok() {
                true => Buffer::new(packed.as_mut_ptr(), limit),
                false => Buffer::growing(NonNull::from(&this.packed).cast(), limit),
            }
        };
        Ok((buffer, this))
    }

    /// Finishes, unless a call of `unpack` that is under way has yet to return.
    #[inline(always)]
    pub fn retire(mut self: Rc<Self>) {
        let Some(only) = Rc::get_mut(&mut self) else { return };
        only.pass.finish();
        let capacity = only.packed.get_mut().capacity();
        let _ = SPARES.try_with(|spares| spares.borrow_mut().keep(self, capacity));
    }

    /// Does not finish: Open MPI frees its states before it destroys its worker.
    pub fn abandon(mut self) {
        self.pass.finish = None;
    }

    /// Unpacks up to `len`, as far as the receive has come.
    #[inline(always)]
    pub fn advance(&self, len: usize) {
        let done = self.done.replace(len);
        if len <= done || self.status.get() != UCS_OK {
            return;
        }
        // SAFETY: the vector was reserved before the first byte came. Then the caller's function,
        // on bytes that the receive has written.
        let status = unsafe {
            let packed = (*self.packed.get()).as_ptr().add(done);
            (self.unpack)(self.pass.state, done, packed.cast(), len - done)
        };
        self.status.set(status);
    }

    /// Unpacks the rest of what was received.
    #[inline(always)]
    pub fn settle(&self, outcome: &mut Outcome) {
        if outcome.error.as_ref().is_some_and(|it| it.kind() != ErrorKind::Truncated) {
            return;
        }
        self.advance(outcome.len);
        match self.status.get() {
            UCS_OK => {}
            UCS_ERR_MESSAGE_TRUNCATED => {
                outcome.error = Some(error!(Truncated, "the message does not fit its datatype"));
            }
            status => outcome.error = Some(error!(InvalidInput, "unpack returned {status}")),
        }
    }
}

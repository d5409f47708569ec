//! Datatypes: contiguous, iov and generic.

use crate::generic::{Generic, Packing, Unpacking};
use crate::status::{guard, status};
use crate::{abi::*, handle::Handle};
use std::ffi::c_void;
use std::mem::MaybeUninit;
use ucp::raw::{Buffer, Packer};
use ucs::{Result, Span, SpanMut, bail};

pub(crate) const BYTES: ucp_datatype_t = 1 << UCP_DATATYPE_SHIFT;

/// The size of an element, if the type is contiguous.
#[inline(always)]
pub fn element_size(datatype: ucp_datatype_t) -> Option<usize> {
    (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG)
        .then_some((datatype >> UCP_DATATYPE_SHIFT) as usize)
}

#[inline(always)]
pub fn generic_in(datatype: ucp_datatype_t) -> Option<*mut Generic> {
    (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC)
        .then_some((datatype & !UCP_DATATYPE_CLASS_MASK) as *mut Generic)
}

/// Where a short message that is not contiguous is put together, which spares it allocations.
pub struct Stack([MaybeUninit<u8>; Self::LEN]);

impl Stack {
    pub(crate) const LEN: usize = 2048;
    pub(crate) const EMPTY: Self = Self([MaybeUninit::uninit(); _]);

    #[inline(always)]
    pub fn room(&mut self) -> SpanMut<'_> {
        // SAFETY: both users, joining and packing, hand on only what they have written.
        unsafe { SpanMut::blank(&mut self.0) }
    }
}

/// Where to receive, and what must be settled once the receive has ended.
pub type Landing = (Buffer, Option<Box<Unpacking>>);

/// Some elements of a datatype, in the caller's memory.
#[derive(Clone, Copy)]
pub struct Data {
    start: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
}

impl Data {
    /// # Safety
    /// The elements must stay valid until the operation ends, and the type until it has started.
    #[inline(always)]
    pub unsafe fn new(start: *const c_void, count: usize, datatype: ucp_datatype_t) -> Self {
        Self { start, count, datatype }
    }

    #[inline(always)]
    pub fn contiguous(self) -> Option<Buffer> {
        let len = element_size(self.datatype)?.checked_mul(self.count)?;
        // SAFETY: the promise made to `new`.
        isize::try_from(len).is_ok().then(|| unsafe { Buffer::new(self.start.cast(), len) })
    }

    /// The bytes where they lie, which a generic type does not tell.
    #[inline(always)]
    pub fn in_place(self) -> Result<Buffer> {
        self.contiguous().map_or_else(|| self.scattered(), Ok)
    }

    #[inline(never)]
    fn scattered(self) -> Result<Buffer> {
        let Self { count, datatype, .. } = self;
        match datatype & UCP_DATATYPE_CLASS_MASK {
            UCP_DATATYPE_IOV => {
                // A request's own claim covers a short list.
                if count > 16 {
                    ucs::headroom::claim("a copy of an iov", count.saturating_mul(48), 0)?;
                }
                // SAFETY: the promise made to `new`.
                Ok(unsafe { Buffer::scattered(self.runs()) })
            }
            UCP_DATATYPE_CONTIG => {
                let size = datatype >> UCP_DATATYPE_SHIFT;
                bail!(InvalidInput, "{count} elements of {size} bytes exceed the address space")
            }
            UCP_DATATYPE_GENERIC => bail!(Unsupported, "put and get take no generic datatype"),
            class => {
                bail!(Unsupported, "datatype class {class} is not contiguous, iov or generic")
            }
        }
    }

    /// The entries of an iov, and none of any other type.
    #[inline(always)]
    fn runs(self) -> impl Iterator<Item = (*const u8, usize)> {
        let count = if self.is_iov() { self.count } else { 0 };
        // SAFETY: the promise made to `new`: there are that many entries.
        let entry = move |index| unsafe { self.start.cast::<ucp_dt_iov_t>().add(index).read() };
        (0..count).map(entry).map(|it| (it.buffer.cast_const().cast(), it.length))
    }

    #[inline(always)]
    fn is_iov(self) -> bool {
        self.datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_IOV
    }

    /// The bytes of an iov, copied to `stack` if they fit.
    #[inline(always)]
    pub fn joined(self, stack: &mut Stack) -> Option<Span<'_>> {
        let (room, total) =
            (stack.room(), self.runs().try_fold(0usize, |sum, (_, len)| sum.checked_add(len))?);
        (self.is_iov() && total <= room.len()).then(|| {
            let copy = |done, (start, len)| {
                // SAFETY: the promise made to `new`.
                done + unsafe { Span::new(start, len) }.copy_to(room.skip(done))
            };
            room.as_span().take(self.runs().fold(0, copy))
        })
    }

    #[inline(always)]
    fn generic(self) -> Option<Generic> {
        // SAFETY: the promise made to `new`.
        generic_in(self.datatype).map(|generic| unsafe { *generic })
    }

    /// Starts to pack them, if the type is generic.
    #[inline(always)]
    pub fn packing(self) -> Option<Result<Packing>> {
        // SAFETY: the promise made to `new`.
        self.generic().map(|generic| unsafe { Packing::start(generic, self.start, self.count) })
    }

    /// The bytes to send.
    #[inline(always)]
    pub fn outgoing(self) -> Result<Buffer> {
        self.contiguous().map_or_else(|| self.gathered(), Ok)
    }

    #[inline(never)]
    fn gathered(self) -> Result<Buffer> {
        match self.packing() {
            Some(packing) => packing?.into_buffer(),
            None => self.scattered(),
        }
    }

    #[inline(always)]
    pub fn incoming(self) -> Result<Landing> {
        self.contiguous().map_or_else(|| self.staged(), |buffer| Ok((buffer, None)))
    }

    #[inline(never)]
    fn staged(self) -> Result<Landing> {
        self.unpacking().unwrap_or_else(|| Ok((self.scattered()?, None)))
    }

    /// Starts to unpack them, if the type is generic.
    #[inline(always)]
    pub fn unpacking(self) -> Option<Result<Landing>> {
        // SAFETY: the promise made to `new`.
        let started = unsafe { Unpacking::start(self.generic()?, self.start, self.count) };
        Some(started.map(|(buffer, unpacking)| (buffer, Some(unpacking))))
    }
}

/// Makes a datatype that the caller's functions pack and unpack. `ops` is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_create_generic(
    ops: *const ucp_generic_dt_ops_t,
    context: *mut c_void,
    datatype_p: *mut ucp_datatype_t,
) -> ucs_status_t {
    // SAFETY: the caller passes its functions and a place to write.
    unsafe {
        let generic = Handle::new(Generic { ops: *ops, context });
        *datatype_p = generic.as_ptr() as ucp_datatype_t | UCP_DATATYPE_GENERIC;
    }
    UCS_OK
}

/// Frees a datatype. Operations that have started with it go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_destroy(datatype: ucp_datatype_t) {
    // SAFETY: it came from `ucp_dt_create_generic`, and the caller gives it up.
    guard((), || drop(generic_in(datatype).map(|generic| unsafe { Box::from_raw(generic) })));
}

/// Reports how many bytes some elements of a datatype make: one element, unless `attr` says more.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_query(
    datatype: ucp_datatype_t,
    attr: *mut ucp_datatype_attr_t,
) -> ucs_status_t {
    // SAFETY: the mask names the fields that exist, and those describe the caller's data.
    status(|| unsafe {
        let count = get!(attr.count if UCP_DATATYPE_ATTR_FIELD_COUNT).unwrap_or(1);
        let buffer = match element_size(datatype) {
            Some(_) => std::ptr::null(),
            None => require!(attr.buffer if UCP_DATATYPE_ATTR_FIELD_BUFFER),
        };
        let data = Data::new(buffer, count, datatype);
        let size = match data.packing() {
            Some(packing) => packing?.left(),
            None => data.in_place()?.len(),
        };
        set!(attr.packed_size if UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE => size);
        Ok(())
    })
}

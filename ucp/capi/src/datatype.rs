//! Datatypes: contiguous, iov and generic.
//!
//! A generic type's functions are the caller's code, which the async thread must never run. So
//! its data is packed whole when the send is posted, and unpacked whole when the receive completes.

use crate::status::{guard, status};
use crate::{abi::*, handle::Handle};
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use ucp::raw::{Buffer, Outcome};
use ucs::{ErrorKind, Result, bail, error};

pub(crate) const BYTES: ucp_datatype_t = 1 << UCP_DATATYPE_SHIFT;

/// The size of an element, if the type is contiguous.
#[inline(always)]
pub fn element_size(datatype: ucp_datatype_t) -> Option<usize> {
    (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG)
        .then_some((datatype >> UCP_DATATYPE_SHIFT) as usize)
}

#[derive(Clone, Copy)]
#[repr(align(8))]
struct Generic {
    ops: ucp_generic_dt_ops_t,
    context: *mut c_void,
}

fn generic_in(datatype: ucp_datatype_t) -> Option<*mut Generic> {
    (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC)
        .then_some((datatype & !UCP_DATATYPE_CLASS_MASK) as *mut Generic)
}

fn needed<F>(function: Option<F>, name: &str) -> Result<F> {
    function.ok_or_else(|| error!(InvalidInput, "the generic datatype has no {name} function"))
}

/// One pass over generic data, from its start to its finish. It has its own copy of the
/// functions, since the type may be destroyed meanwhile.
struct Pass {
    ops: ucp_generic_dt_ops_t,
    state: *mut c_void,
}

impl Pass {
    fn packed_size(&self) -> Result<usize> {
        // SAFETY: the caller's function, on the state that its start gave.
        Ok(unsafe { needed(self.ops.packed_size, "packed_size")?(self.state) })
    }

    fn pack(self) -> Result<Vec<u8>> {
        let (pack, size, mut bytes) = (needed(self.ops.pack, "pack")?, self.packed_size()?, vec![]);
        if bytes.try_reserve_exact(size).is_err() {
            bail!(OutOfMemory, "cannot allocate {size} bytes to pack a datatype into");
        }
        while bytes.len() < size {
            let (done, room) = (bytes.len(), size - bytes.len());
            // SAFETY: the caller's function fills as much of the spare room as it says.
            unsafe {
                let len =
                    pack(self.state, done, bytes.spare_capacity_mut().as_mut_ptr().cast(), room);
                if !(1..=room).contains(&len) {
                    bail!(InvalidInput, "a datatype packed {len} bytes where {room} were left");
                }
                bytes.set_len(done + len);
            }
        }
        Ok(bytes)
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        // SAFETY: the caller's function, once, on the state that its start gave.
        self.ops.finish.into_iter().for_each(|finish| unsafe { finish(self.state) });
    }
}

/// A receive into generic data, with the packed bytes as they arrive.
pub struct Unpacking {
    pass: Pass,
    /// A type of up to this size needs no more allocations. A longer one's vector has what arrives.
    short: [MaybeUninit<u8>; 128],
    long: Vec<u8>,
}

impl Unpacking {
    /// Does not finish: Open MPI frees its states before it destroys its worker.
    pub fn abandon(self) {
        std::mem::forget(self.pass);
    }

    /// Unpacks what was received, and finishes.
    pub fn settle(&self, outcome: &mut Outcome) {
        let has_data = outcome.error.as_ref().is_none_or(|it| it.kind() == ErrorKind::Truncated);
        let Some(unpack) = self.pass.ops.unpack.filter(|_| has_data && outcome.len > 0) else {
            return;
        };
        let packed =
            if self.long.capacity() > 0 { self.long.as_ptr() } else { self.short.as_ptr().cast() };
        // SAFETY: the caller's function, on the bytes that the receive has written.
        match unsafe { unpack(self.pass.state, 0, packed.cast(), outcome.len) } {
            UCS_OK => {}
            UCS_ERR_MESSAGE_TRUNCATED => {
                outcome.error = Some(error!(Truncated, "the message does not fit its datatype"));
            }
            status => outcome.error = Some(error!(InvalidInput, "unpack returned {status}")),
        }
    }
}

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
    fn contiguous(self) -> Option<Buffer> {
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
        let Self { start, count, datatype } = self;
        match datatype & UCP_DATATYPE_CLASS_MASK {
            // SAFETY: the promise made to `new`: there are that many entries.
            UCP_DATATYPE_IOV => Ok(unsafe {
                let entries =
                    (0..count).map(|index| start.cast::<ucp_dt_iov_t>().add(index).read());
                Buffer::scattered(entries.map(|it| (it.buffer.cast_const().cast(), it.length)))
            }),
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

    fn generic(self) -> Option<Generic> {
        // SAFETY: the promise made to `new`.
        generic_in(self.datatype).map(|generic| unsafe { *generic })
    }

    fn start_pack(self, Generic { ops, context }: Generic) -> Result<Pass> {
        // SAFETY: the caller's function, on the caller's data.
        let state =
            unsafe { needed(ops.start_pack, "start_pack")?(context, self.start, self.count) };
        Ok(Pass { ops, state })
    }

    /// The bytes to send.
    #[inline(always)]
    pub fn outgoing(self) -> Result<Buffer> {
        self.contiguous().map_or_else(|| self.gathered(), Ok)
    }

    #[inline(never)]
    fn gathered(self) -> Result<Buffer> {
        match self.generic() {
            Some(generic) => self.start_pack(generic)?.pack().map(Buffer::owned),
            None => self.scattered(),
        }
    }

    /// Where to receive, and what must be settled once the receive has ended.
    #[inline(always)]
    pub fn incoming(self) -> Result<(Buffer, Option<Box<Unpacking>>)> {
        self.contiguous().map_or_else(|| self.staged(), |buffer| Ok((buffer, None)))
    }

    #[inline(never)]
    fn staged(self) -> Result<(Buffer, Option<Box<Unpacking>>)> {
        let Some(Generic { ops, context }) = self.generic() else {
            return Ok((self.scattered()?, None));
        };
        let start = needed(ops.unpack, "unpack").and(needed(ops.start_unpack, "start_unpack"))?;
        // SAFETY: the caller's function, on the caller's data.
        let state = unsafe { start(context, self.start.cast_mut(), self.count) };
        let pass = Pass { ops, state };
        let limit = pass.packed_size()?;
        let mut unpacking =
            Box::new(Unpacking { pass, short: [MaybeUninit::uninit(); _], long: Vec::new() });
        // SAFETY: both stay in their box, untouched, until the receive is settled.
        let buffer = unsafe {
            match unpacking.short.get_mut(..limit) {
                Some(short) => Buffer::new(short.as_mut_ptr().cast(), limit),
                None => Buffer::growing(NonNull::from(&mut unpacking.long), limit),
            }
        };
        Ok((buffer, Some(unpacking)))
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
        let size = match data.generic() {
            Some(generic) => data.start_pack(generic)?.packed_size()?,
            None => data.in_place()?.len(),
        };
        set!(attr.packed_size if UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE => size);
        Ok(())
    })
}

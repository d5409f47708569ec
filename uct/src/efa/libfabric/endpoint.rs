//! An `FI_EP_RDM` endpoint, with its completion queue and address vector.

use super::library::Library;
use super::{Device, Object, Region, call, check, failure, sys};
use crate::efa::port::{Action, Address, Completion, Limits, Offer, Operation, Port, Tag};
use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr;
use std::sync::Arc;
use ucs::{Error, Result, Span, bail, dynamic::text};

// Options that are newer than the oldest headers we build with. Older libraries refuse them.
const OPT_SHARED_MEMORY_PERMITTED: c_int = 11;
const OPT_MAX_MSG_SIZE: c_int = 12;
const OPT_MAX_RMA_SIZE: c_int = 14;
const OPT_EFA_EMULATED_READ: c_int = -(0xefa << 16) + 1;
const OPT_EFA_EMULATED_WRITE: c_int = -(0xefa << 16) + 2;

/// Up to this size, the providers that take longer messages still send them in one step.
const MAX_PACKET: usize = 16 << 10;
/// What EFA's device sends as one. Of a longer send, the `efa` fabric may report each part's failure,
/// and the second would end whichever operation has its context by then.
const MAX_EFA_PACKET: usize = 8 << 10;
const MAX_RECEIVES: usize = 256;
/// A socket holds what has no receive yet, and fewer buffers in rotation stay in the cache.
const SOCKET_RECEIVES: usize = 8;
const MAX_SENDS: usize = 4096;
const MAX_NAME: usize = 256;
const BATCH: usize = 16;
const AGAIN: isize = -(libc::EAGAIN as isize);

/// An endpoint that is ready for use.
pub struct Endpoint {
    // Closed in this order.
    endpoint: Object<sys::fid_ep>,
    addresses: Object<sys::fid_av>,
    queue: Object<sys::fid_cq>,
    /// Without one, EFA aborts the process when work of its own fails.
    events: Option<Object<sys::fid_eq>>,
    contexts: Contexts,
    device: Arc<Device>,
    descriptor: Option<RawFd>,
    name: Vec<u8>,
    limits: Limits,
}

impl Endpoint {
    /// With `waitable`, it has a descriptor if the provider offers one. One that `mimics_efa` has
    /// what only EFA needs.
    pub fn open(device: &Arc<Device>, waitable: bool, mimics_efa: bool) -> Result<Self> {
        let attributes = &device.attributes;
        let receives = attributes.receives.min(if attributes.is_tcp() {
            SOCKET_RECEIVES
        } else {
            MAX_RECEIVES
        });
        let depth = receives + attributes.sends.min(MAX_SENDS);
        // EFA does not guard its queue against overruns, and injected packets pass through it too.
        let entries = if attributes.is_efa() { receives + attributes.sends } else { depth };
        let (queue, descriptor) = open_queue(device, entries, waitable)?;
        let events =
            (attributes.is_efa() || mimics_efa).then(|| open_events(device)).transpose()?;
        let (domain, none) = (device.domain.raw(), ptr::null_mut());
        // SAFETY: each call is on an open object, with arguments as its manual page describes.
        unsafe {
            let mut table = sys::fi_av_attr { type_: sys::FI_AV_TABLE, ..Default::default() };
            let addresses = Object::open(
                "open an address vector",
                |out| call!(domain, ops => av_open(domain, &mut table, out, none)),
            )?;
            let endpoint: Object<sys::fid_ep> = Object::open(
                "open an endpoint",
                |out| call!(domain, ops => endpoint(domain, device.info.raw(), out, none)),
            )?;
            let fid = endpoint.fid();
            if attributes.is_efa() {
                // Ferrule has shared memory of its own, and EFA's would rule out a wait object.
                let (level, no) = (sys::FI_OPT_ENDPOINT as c_int, ptr::from_ref(&false).cast());
                call!(endpoint.raw(), ops => setopt(fid, level, OPT_SHARED_MEMORY_PERMITTED, no, 1));
            }
            let both = (sys::FI_SEND | sys::FI_RECV).into();
            check("bind an address vector", call!(fid, ops => bind(fid, addresses.fid(), 0)))?;
            check("bind a completion queue", call!(fid, ops => bind(fid, queue.fid(), both)))?;
            if let Some(events) = &events {
                check("bind an event queue", call!(fid, ops => bind(fid, events.fid(), 0)))?;
            }
            let enable = sys::FI_ENABLE as c_int;
            check("enable an endpoint", call!(fid, ops => control(fid, enable, none)))?;

            let (mut name, mut len) = (vec![0u8; MAX_NAME], MAX_NAME);
            let named =
                call!(endpoint.raw(), cm => getname(fid, name.as_mut_ptr().cast(), &mut len));
            check("name an endpoint", named)?;
            name.truncate(len);
            let limits = limits(device, &endpoint, receives);
            let (contexts, device) = (Contexts::new(receives, depth - receives), device.clone());
            Ok(Self {
                endpoint,
                addresses,
                queue,
                events,
                contexts,
                device,
                descriptor,
                name,
                limits,
            })
        }
    }

    #[cold]
    fn read_error(&mut self) -> Option<Completion> {
        let (queue, mut entry) = (self.queue.raw(), sys::fi_cq_err_entry::default());
        let mut buffer = [0; 256];
        // SAFETY: the queue is open, and the provider's data is used before the next read.
        let detail = unsafe {
            if call!(queue, ops => readerr(queue, &mut entry, 0)) <= 0 {
                return None;
            }
            let explain = (*(*queue).ops).strerror.filter(|_| entry.prov_errno != 0);
            explain.map(|explain| {
                let (start, room) = (buffer.as_mut_ptr(), buffer.len() - 1);
                format!(
                    " ({})",
                    text(explain(queue, entry.prov_errno, entry.err_data, start, room))
                )
            })
        };
        let tag = self.contexts.release(entry.op_context)?;
        let action = match tag {
            Tag::Receive(_) => "receive",
            Tag::Send(_) => "reach the peer",
            Tag::Transfer(_) => "access the peer's memory",
        };
        let error = failure(action, entry.err.abs(), &detail.unwrap_or_default());
        Some(Completion { tag, result: Err(error) })
    }
}

impl Drop for Endpoint {
    /// Before 2.5.1, closing `efa-direct` with an error unread uses freed memory.
    fn drop(&mut self) {
        if self.device.attributes.is_direct() && self.queue.1.is_current() {
            self.read_error();
        }
    }
}

fn open_events(device: &Device) -> Result<Object<sys::fid_eq>> {
    let fabric = device.fabric.raw();
    let mut wanted = sys::fi_eq_attr { wait_obj: sys::FI_WAIT_NONE, ..Default::default() };
    // SAFETY: the fabric is open.
    unsafe {
        Object::open(
            "open an event queue",
            |out| call!(fabric, ops => eq_open(fabric, &mut wanted, out, ptr::null_mut())),
        )
    }
}

/// Opens a completion queue with a wait object if one is wanted and the provider has them.
fn open_queue(
    device: &Device,
    size: usize,
    waitable: bool,
) -> Result<(Object<sys::fid_cq>, Option<RawFd>)> {
    let domain = device.domain.raw();
    let open = |wait_obj| {
        let format = sys::FI_CQ_FORMAT_MSG;
        let mut wanted = sys::fi_cq_attr { size, format, wait_obj, ..Default::default() };
        // SAFETY: the domain is open.
        unsafe {
            Object::open(
                "open a completion queue",
                |out| call!(domain, ops => cq_open(domain, &mut wanted, out, ptr::null_mut())),
            )
        }
    };
    // The `efa` fabric has work to do, such as resending, that no completion announces.
    let trusted = !device.attributes.is_efa() || device.attributes.is_direct();
    if waitable
        && trusted
        && let Ok(queue) = open(sys::FI_WAIT_FD)
    {
        let (fid, mut descriptor): (_, RawFd) = (queue.fid(), -1);
        let (command, out) = (sys::FI_GETWAIT as c_int, (&raw mut descriptor).cast());
        // SAFETY: for `FI_WAIT_FD`, the command stores one descriptor.
        if unsafe { call!(fid, ops => control(fid, command, out)) } == 0 && descriptor >= 0 {
            return Ok((queue, Some(descriptor)));
        }
    }
    Ok((open(sys::FI_WAIT_NONE)?, None))
}

fn limits(device: &Device, endpoint: &Object<sys::fid_ep>, receives: usize) -> Limits {
    fn option<T: Default>(endpoint: &Object<sys::fid_ep>, name: c_int) -> Option<T> {
        let (mut value, mut len) = (T::default(), size_of::<T>());
        let (level, out) = (sys::FI_OPT_ENDPOINT as c_int, (&raw mut value).cast());
        // SAFETY: the provider stores at most `len` bytes, of the option's own type.
        let returned = unsafe {
            call!(endpoint.raw(), ops => getopt(endpoint.fid(), level, name, out, &mut len))
        };
        (returned == 0).then_some(value)
    }
    let attributes = &device.attributes;
    // With RDMA, efa-direct's `max_msg_size` is that of a read. A send is far shorter.
    let size =
        |name| option(endpoint, name).filter(|&size| size > 0).unwrap_or(attributes.max_size);
    // Where the provider would make messages of a read or write, our own messages do better.
    // Those of rxd also never give up on a dead peer, and so would keep the user's buffer.
    let rma = attributes.rma
        && !attributes.demands(sys::FI_MR_ENDPOINT)
        && attributes.protocol != sys::FI_PROTO_RXD;
    let native =
        |emulated| rma && (!attributes.is_efa() || option(endpoint, emulated) == Some(false));
    // Only `efa-direct` tells the device's own limit.
    let is_untold = attributes.is_efa() && !attributes.is_direct();
    let longest_packet = if is_untold { MAX_EFA_PACKET } else { MAX_PACKET };
    Limits {
        packet: size(OPT_MAX_MSG_SIZE).min(longest_packet),
        inject: attributes.inject_size,
        receives,
        transfer: size(OPT_MAX_RMA_SIZE),
        reads: native(OPT_EFA_EMULATED_READ),
        writes: native(OPT_EFA_EMULATED_WRITE),
        pins: attributes.demands(sys::FI_MR_LOCAL) || attributes.is_efa(),
        // The `efa` fabric numbers each peer's packets, and aborts if only one end starts anew.
        forgets: !attributes.is_efa()
            || attributes.is_direct() && Library::get().is_ok_and(|it| it.removes_any_address),
    }
}

#[inline]
fn offer(action: &str, returned: isize) -> Result<Offer> {
    if returned == AGAIN { Ok(Offer::Busy) } else { check(action, returned).map(|()| Offer::Taken) }
}

impl Port for Endpoint {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn name(&self) -> &[u8] {
        &self.name
    }

    fn insert(&mut self, name: &[u8]) -> Result<Address> {
        // The provider takes no length, and reads as much as the format calls for.
        let mut padded = [0u64; MAX_NAME / 8];
        let fits = match self.device.attributes.address_format {
            sys::FI_ADDR_STR => name.len() < MAX_NAME,
            sys::FI_SOCKADDR..=sys::FI_SOCKADDR_IB => {
                name.len() <= self.name.len() && name.first() == self.name.first()
            }
            _ => name.len() <= self.name.len(),
        };
        if !fits || name.is_empty() {
            bail!(InvalidAddress, "the peer's libfabric address is damaged");
        }
        Span::from(name).copy_to(zerocopy::IntoBytes::as_mut_bytes(&mut padded[..]).into());
        let (table, name, mut address) = (self.addresses.raw(), padded.as_ptr().cast(), u64::MAX);
        // SAFETY: the vector is open, and the name is padded with zeros beyond any format's length.
        let inserted = unsafe {
            call!(table, ops => insert(table, name, 1, &mut address, 0, ptr::null_mut()))
        };
        if inserted != 1 || address == u64::MAX {
            bail!(Unreachable, "libfabric does not accept the peer's address");
        }
        Ok(Address(address))
    }

    fn remove(&mut self, Address(mut address): Address) {
        let table = self.addresses.raw();
        // SAFETY: the vector is open. A provider that cannot remove keeps the entry, harmlessly.
        unsafe { call!(table, ops => remove(table, &mut address, 1, 0)) };
    }

    fn inject(&mut self, to: Address, packet: Span<'_>) -> Result<Offer> {
        let (endpoint, start) = (self.endpoint.raw(), packet.as_ptr().cast());
        // SAFETY: the packet is read only during the call.
        offer("send", unsafe {
            call!(endpoint, msg => inject(endpoint, start, packet.len(), to.0))
        })
    }

    unsafe fn post(&mut self, operation: Operation<'_>) -> Result<Offer> {
        let Some(context) = self.contexts.claim(operation.tag, operation.is_alone) else {
            return Ok(Offer::Busy);
        };
        let (start, len) = (operation.buffer.as_ptr().cast::<c_void>(), operation.buffer.len());
        let mut desc = operation.region.map_or(ptr::null_mut(), Region::descriptor);
        let ep = self.endpoint.raw();
        // SAFETY: the caller vouches for the buffer, and the context is claimed until completion.
        let returned = unsafe {
            match operation.action {
                Action::Receive => call!(ep, msg => recv(ep, start, len, desc, u64::MAX, context)),
                Action::Send(to) => call!(ep, msg => send(ep, start, len, desc, to.0, context)),
                Action::Read(from, at) => {
                    call!(ep, rma => read(ep, start, len, desc, from.0, at.offset, at.key, context))
                }
                Action::Write(to, at) => {
                    let write = sys::fi_msg_rma {
                        msg_iov: &sys::iovec { iov_base: start, iov_len: len },
                        desc: &mut desc,
                        iov_count: 1,
                        addr: to.0,
                        rma_iov: &sys::fi_rma_iov { addr: at.offset, len, key: at.key },
                        rma_iov_count: 1,
                        context,
                        data: 0,
                    };
                    let flags = (sys::FI_COMPLETION | sys::FI_DELIVERY_COMPLETE).into();
                    call!(ep, rma => writemsg(ep, &write, flags))
                }
            }
        };
        if returned != 0 {
            self.contexts.release(context);
        }
        offer("post an operation", returned)
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        let mut entries = [MaybeUninit::<sys::fi_cq_msg_entry>::uninit(); BATCH];
        let (queue, out) = (self.queue.raw(), entries.as_mut_ptr().cast());
        // SAFETY: the queue was opened with this format of entry.
        let count = unsafe { call!(queue, ops => read(queue, out, BATCH)) };
        if count == -(sys::FI_EAVAIL as isize) {
            completions.extend(self.read_error());
        }
        for entry in entries.iter().take(count.max(0) as usize) {
            // SAFETY: the provider has filled that many.
            let entry = unsafe { entry.assume_init_ref() };
            let tag = self.contexts.release(entry.op_context);
            completions.extend(tag.map(|tag| Completion { tag, result: Ok(entry.len) }));
        }
    }

    fn take_trouble(&mut self) -> Option<Error> {
        let (events, mut entry) = (self.events.as_ref()?.raw(), sys::fi_eq_err_entry::default());
        // SAFETY: the queue is open, and the provider's data is not used.
        let is_there = unsafe { call!(events, ops => readerr(events, &mut entry, 0)) } > 0;
        is_there.then(|| failure("keep the provider going", entry.err.abs(), ""))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: it is open for as long as the queue is.
        self.descriptor.map(|descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) })
    }

    fn arm(&mut self) -> bool {
        let (fabric, mut queue) = (self.device.fabric.raw(), self.queue.fid());
        // SAFETY: the queue belongs to this fabric, and has a wait object.
        self.descriptor.is_some()
            && unsafe { call!(fabric, ops => trywait(fabric, &mut queue, 1)) } == 0
    }
}

/// The scratch space that `FI_CONTEXT2` lends the provider for each operation in flight.
struct Contexts {
    scratch: Box<[UnsafeCell<[u64; 8]>]>,
    tags: Vec<Option<Tag>>,
    free: Vec<usize>,
    /// How many more may be claimed for anything but receives, and an eighth of what that was at
    /// first. Some providers take any number, and a worker must still hear and answer.
    for_others: usize,
    eighth: usize,
}

impl Contexts {
    fn new(receives: usize, others: usize) -> Self {
        let count = receives + others;
        const { assert!(size_of::<sys::fi_context2>() <= size_of::<[u64; 8]>()) };
        let scratch = (0..count).map(|_| UnsafeCell::default()).collect();
        Self {
            scratch,
            tags: vec![None; count],
            free: (0..count).rev().collect(),
            for_others: others,
            eighth: others / 8,
        }
    }

    /// Peers that have stopped answering hold theirs for good, so the last go only to idle ones.
    fn claim(&mut self, tag: Tag, is_alone: bool) -> Option<*mut c_void> {
        if !matches!(tag, Tag::Receive(_)) {
            let eighths_kept =
                2 * usize::from(!is_alone) + usize::from(matches!(tag, Tag::Transfer(_)));
            if self.for_others <= eighths_kept * self.eighth {
                return None;
            }
            self.for_others -= 1;
        }
        let index = self.free.pop()?;
        self.tags[index] = Some(tag);
        Some(self.scratch[index].get().cast())
    }

    /// `None` for what is not a claimed context, such as that of an injected packet that failed.
    fn release(&mut self, context: *mut c_void) -> Option<Tag> {
        let index =
            context.addr().wrapping_sub(self.scratch.as_ptr().addr()) / size_of::<[u64; 8]>();
        let tag = self.tags.get_mut(index)?.take()?;
        self.free.push(index);
        self.for_others += usize::from(!matches!(tag, Tag::Receive(_)));
        Some(tag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ucs::slab::Id;

    #[test]
    fn busy_peers_leave_contexts_for_idle_ones_and_nothing_takes_those_of_receives() {
        let mut contexts = Contexts::new(8, 256);
        let [transfer, send, receive] =
            [Tag::Transfer, Tag::Send, Tag::Receive].map(|it| it(Id(0)));
        for _ in 0..2 {
            let claims = [
                (transfer, false),
                (send, false),
                (transfer, true),
                (send, true),
                (receive, false),
            ]
            .map(|(tag, is_alone)| {
                Vec::from_iter(std::iter::from_fn(|| contexts.claim(tag, is_alone)))
            });
            assert_eq!(claims.each_ref().map(Vec::len), [160, 32, 32, 32, 8]);
            assert!(claims.concat().into_iter().all(|claim| contexts.release(claim).is_some()));
        }
    }
}

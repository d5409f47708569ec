//! What all operations share: their parameters, their request, and what their call returns.

use crate::datatype::{self, Data};
use crate::endpoint_table::Endpoint;
use crate::generic::Unpacking;
use crate::handle::ucp_ep_h;
use crate::status::{pointer_to, report, status_of, status_ptr};
use crate::{abi::*, request::code_of};
use std::ffi::c_void;
use std::mem::transmute;
use std::ptr::{NonNull, null_mut};
use ucp::raw::{
    Buffer, Delivery, Hooks, Label, Notify, Outcome, Prepare, Request, Settle, Settling, Short,
    Started, Worker, would_wait,
};
use ucs::{ErrorKind, Result, Span, SpanMut, bail};

/// The fields that say what and where the data is.
pub(crate) const LAYOUT: u32 = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_MEMORY_TYPE;

/// The caller's `ucp_request_param_t`, read one field at a time and only when it is needed.
#[derive(Clone, Copy)]
pub struct Params {
    fields: *const ucp_request_param_t,
    mask: u32,
}

/// Methods that give a field, if the mask has its bit.
macro_rules! optional_fields {
    ($($field:ident: $type:ty, if $bit:ident;)+) => {$(
        #[inline(always)]
        pub fn $field(self) -> Option<$type> {
            // SAFETY: the mask names the field.
            self.has($bit).then(|| unsafe { (*self.fields).$field })
        }
    )+};
}

impl Params {
    /// # Safety
    /// `fields` must be valid for the rest of the call, and so must all that they point to.
    #[inline(always)]
    pub unsafe fn new(fields: *const ucp_request_param_t) -> Self {
        // SAFETY: the caller's promise.
        Self { fields, mask: unsafe { (*fields).op_attr_mask } }
    }

    #[inline(always)]
    pub fn has(self, bits: u32) -> bool {
        self.mask & bits != 0
    }

    /// Parameters that are known to have none of `bits`, in a form that shows the compiler so.
    #[inline(always)]
    pub fn lacking(self, bits: u32) -> Self {
        Self { mask: self.mask & !bits, ..self }
    }

    /// The same, if they have none.
    #[inline(always)]
    pub fn without(self, bits: u32) -> Option<Self> {
        (!self.has(bits)).then_some(self.lacking(bits))
    }

    optional_fields! {
        request: *mut c_void, if UCP_OP_ATTR_FIELD_REQUEST;
        cb: ucp_request_callback_t, if UCP_OP_ATTR_FIELD_CALLBACK;
        user_data: *mut c_void, if UCP_OP_ATTR_FIELD_USER_DATA;
        datatype: ucp_datatype_t, if UCP_OP_ATTR_FIELD_DATATYPE;
        reply_buffer: *mut c_void, if UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        memory_type: ucs_memory_type_t, if UCP_OP_ATTR_FIELD_MEMORY_TYPE;
        recv_info: ucp_request_recv_info_t, if UCP_OP_ATTR_FIELD_RECV_INFO;
    }

    #[inline(always)]
    pub fn may_wait(self) -> bool {
        !self.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
    }

    /// Programs that work on UCX may count on such a send to end before it is matched.
    #[inline(always)]
    pub fn delivery(self) -> Delivery {
        if self.has(UCP_OP_ATTR_FLAG_FAST_CMPL) { Delivery::Prompt } else { Delivery::BySize }
    }

    /// For an operation that always needs the peer. As on UCX, it cannot be forbidden to wait.
    #[inline(always)]
    pub fn allowed_to_wait(self) -> Self {
        self.lacking(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
    }

    #[inline(always)]
    pub fn flags(self) -> u32 {
        // SAFETY: the mask names the field.
        if self.has(UCP_OP_ATTR_FIELD_FLAGS) { unsafe { (*self.fields).flags } } else { 0 }
    }

    #[inline(always)]
    pub fn check_memory_type(self) -> Result<()> {
        self.memory_type().map_or(Ok(()), check_memory_type)
    }

    /// Whether the data is host memory of a generic type, and the call may return a request.
    #[inline(always)]
    pub fn is_generic(self) -> bool {
        self.datatype().and_then(datatype::generic_in).is_some()
            && self.memory_type().is_none_or(is_host_memory)
            && self.may_wait()
    }

    /// Like [`data`](Self::data), if that is one run of host memory and the mask has none of `bits`.
    ///
    /// # Safety
    /// As for [`data`](Self::data).
    #[inline(always)]
    pub unsafe fn plain_bytes(
        self,
        (buffer, count): (*const c_void, usize),
        bits: u32,
    ) -> Option<SpanMut<'static>> {
        let mut len = count;
        if self.has(bits | LAYOUT) {
            if self.has(bits) || !self.memory_type().is_none_or(is_host_memory) {
                return None;
            }
            len = self.datatype().map_or(Some(1), datatype::element_size)?.checked_mul(count)?;
        }
        // SAFETY: the caller's promise.
        isize::try_from(len).is_ok().then(|| unsafe { SpanMut::new(buffer.cast_mut().cast(), len) })
    }

    /// [`plain_bytes`](Self::plain_bytes), for a send that may end without a request.
    ///
    /// # Safety
    /// As for [`data`](Self::data).
    #[inline(always)]
    pub unsafe fn bytes_to_send(self, data: (*const c_void, usize)) -> Option<Span<'static>> {
        // SAFETY: the caller's promise.
        unsafe { self.plain_bytes(data, UCP_OP_ATTR_FLAG_NO_IMM_CMPL) }.map(SpanMut::as_span)
    }

    /// The same, but only for bytes as they are.
    ///
    /// # Safety
    /// As for [`data`](Self::data).
    #[inline(always)]
    pub unsafe fn line_to_send(self, data: (*const c_void, usize)) -> Option<Span<'static>> {
        // SAFETY: the caller's promise.
        unsafe { self.without(LAYOUT | UCP_OP_ATTR_FLAG_NO_IMM_CMPL)?.bytes_to_send(data) }
    }

    /// `count` elements of the datatype at `buffer`.
    ///
    /// # Safety
    /// They must stay valid until the operation ends.
    #[inline(always)]
    pub unsafe fn data(self, buffer: *const c_void, count: usize) -> Result<Data> {
        self.check_memory_type()?;
        // SAFETY: the caller's promise.
        Ok(unsafe { Data::new(buffer, count, self.datatype().unwrap_or(datatype::BYTES)) })
    }
}

#[inline(always)]
fn is_host_memory(memory_type: ucs_memory_type_t) -> bool {
    matches!(memory_type, UCS_MEMORY_TYPE_HOST | UCS_MEMORY_TYPE_UNKNOWN)
}

#[inline(always)]
pub fn check_memory_type(memory_type: ucs_memory_type_t) -> Result<()> {
    if !is_host_memory(memory_type) {
        bail!(Unsupported, "only host memory is supported, and type {memory_type} is a device's");
    }
    Ok(())
}

/// An operation that is about to start. Its hooks' words are the callback, the user data, and
/// the state of a generic datatype.
pub struct Operation<'a> {
    worker: &'a Worker,
    params: Params,
    notify: Notify,
    settle: Option<Settle>,
}

impl<'a> Operation<'a> {
    /// One whose callback takes just a status.
    #[inline(always)]
    pub fn send(worker: &'a Worker, params: Params) -> Self {
        Self { worker, params, notify: notify_send, settle: Some(explain) }
    }

    #[inline(always)]
    pub fn tag_receive(worker: &'a Worker, params: Params) -> Self {
        Self { worker, params, notify: notify_tag, settle: None }
    }

    /// A receive whose callback takes a length.
    #[inline(always)]
    pub fn receive(worker: &'a Worker, params: Params) -> Self {
        Self { worker, params, notify: notify_length, settle: None }
    }

    #[inline(always)]
    pub fn request(&self) -> Result<Request> {
        self.request_with(None)
    }

    #[inline(always)]
    pub fn request_with(&self, unpacking: Option<Box<Unpacking>>) -> Result<Request> {
        let request = match self.storage() {
            // SAFETY: the caller lends the room before its handle.
            Some(handle) => unsafe { self.worker.external_request(handle) },
            None => self.worker.request()?,
        };
        self.equip(request, unpacking);
        Ok(request)
    }

    /// The handle of the caller's own request, if it has brought one.
    #[inline(always)]
    pub fn storage(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.params.request()?.cast())
    }

    /// Gives a new request its hooks.
    #[inline(always)]
    pub fn equip(&self, request: Request, unpacking: Option<Box<Unpacking>>) {
        if self.settle.is_some() || unpacking.is_some() || self.params.cb().is_some() {
            // SAFETY: the request has not started.
            unsafe { request.set_hooks(self.hooks(unpacking)) };
        }
    }

    /// The same for a receive that is [posted at once](Worker::post_now) and is to be unpacked. With
    /// no `notify` hook it would be completed past the events, and so left unsettled.
    #[inline(always)]
    pub fn equip_staged(&self, request: Request, unpacking: Option<Box<Unpacking>>) {
        // SAFETY: the request has not started.
        unsafe { request.set_hooks(Hooks { notify: Some(self.notify), ..self.hooks(unpacking) }) };
    }

    #[inline(always)]
    fn hooks(&self, unpacking: Option<Box<Unpacking>>) -> Hooks {
        // SAFETY: every member of the union is an optional function.
        let callback = self.params.cb().and_then(|callback| unsafe { callback.send });
        Hooks {
            settle: if unpacking.is_some() { Some(unpack) } else { self.settle },
            notify: callback.map(|_| self.notify),
            words: [
                callback.map_or(0, |callback| callback as usize),
                self.params.user_data().unwrap_or_default() as usize,
                unpacking.map_or(0, |unpacking| Box::into_raw(unpacking) as usize),
            ],
        }
    }

    /// Where a receive puts `data`, and its request.
    #[inline(always)]
    pub fn landing(&self, data: Data) -> Result<(Buffer, Request)> {
        let (buffer, unpacking) = data.incoming()?;
        Ok((buffer, self.request_with(unpacking)?))
    }

    /// Makes the request if the operation turns out to need one, and the caller allows that.
    #[inline(always)]
    pub fn prepare(&self) -> impl Prepare {
        #[inline(always)]
        || if self.params.may_wait() { self.request() } else { Err(would_wait()) }
    }

    /// The return value of a call that was given [`prepare`](Self::prepare).
    #[inline(always)]
    pub fn conclude_on(&self, ep: &Endpoint, started: Result<Started>) -> Result<ucs_status_ptr_t> {
        match started {
            Ok(started) => self.conclude(started),
            Err(error) if error.kind() == ErrorKind::InUse => {
                // The caller will try again, and only a connection can make that succeed.
                self.worker.activate(ep.id).map(|()| pointer_to(UCS_ERR_NO_RESOURCE))
            }
            Err(error) => Err(error),
        }
    }

    #[inline(always)]
    pub fn conclude(&self, started: Started) -> Result<ucs_status_ptr_t> {
        self.conclude_with(started, |_| ())
    }

    /// The call's return value. `tell` gets the outcome if no request is returned to hold it.
    #[inline(always)]
    pub fn conclude_with(
        &self,
        started: Started,
        tell: impl FnOnce(&Outcome),
    ) -> Result<ucs_status_ptr_t> {
        let wants_request = self.params.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        // SAFETY: the request is this call's until the handle is returned.
        unsafe {
            let (request, outcome) = match started {
                Started::Pending(request) => {
                    // Another thread's callback may have freed the caller's storage by now.
                    return Ok(self.storage().unwrap_or_else(|| request.handle()).as_ptr().cast());
                }
                Started::Done(_) if !wants_request => return Ok(null_mut()),
                Started::Done(_) => (self.request()?, Outcome::default()),
                Started::Finished(request, outcome)
                    if outcome.error.as_ref().is_some_and(|it| it.kind() == ErrorKind::InUse) =>
                {
                    request.discard(outcome);
                    return Ok(pointer_to(UCS_ERR_NO_RESOURCE));
                }
                Started::Finished(request, outcome) => (request, outcome),
            };
            if wants_request {
                let handle = request.handle();
                self.worker.in_turn_for(request, || request.complete(outcome));
                return Ok(handle.as_ptr().cast());
            }
            let outcome = request.discard(outcome);
            tell(&outcome);
            Ok(outcome.error.map_or(null_mut(), |error| pointer_to(status_of(error.kind()))))
        }
    }
}

/// What a call returns that sends `bytes` from its own stack, unless the short paths decline.
#[inline(always)]
pub fn send_copy(
    ep: ucp_ep_h,
    label: Label,
    bytes: Span<'_>,
    params: Params,
) -> Option<Result<ucs_status_ptr_t>> {
    let (worker, operation) = (&ep.worker.raw, Operation::send(&ep.worker.raw, params));
    let is_sent = worker.send_line(ep.id, label, bytes);
    let started = match if is_sent { Short::Done } else { worker.send_now(ep.id, label, bytes) } {
        Short::Done => Started::Done(0),
        Short::Posted => worker.await_posted(ep.id, operation.prepare()),
        Short::Declined => return None,
    };
    Some(operation.conclude(started))
}

/// What a call returns after a try at the short path, unless that has declined.
///
/// # Safety
/// As for [`Params::new`]. The parameters must allow the call to end without a request.
#[inline(always)]
pub unsafe fn follow_up(
    short: Short,
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> Option<ucs_status_ptr_t> {
    match short {
        Short::Done => Some(null_mut()),
        // SAFETY: the caller's promise.
        Short::Posted => Some(unsafe { await_posted(ep, param) }),
        Short::Declined => None,
    }
}

#[inline(never)]
unsafe extern "C" fn await_posted(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller passes parameters.
    let params = unsafe { Params::new(param) }.lacking(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    let operation = Operation::send(&ep.worker.raw, params);
    status_ptr(|| operation.conclude(ep.worker.raw.await_posted(ep.id, operation.prepare())))
}

/// Blocks until an operation whose request, if it has one, is from the pool has ended.
pub fn finish(worker: &Worker, started: Result<Started>) -> Result<()> {
    // SAFETY: the request has not been handed out.
    unsafe { worker.finish(started?) }.error.map_or(Ok(()), Err)
}

/// Logs why an operation was refused. An endpoint logs its own failure, once.
fn explain(_: &[usize; 3], settling: Settling<'_>) {
    use ErrorKind::{AccessDenied, InvalidInput, InvalidKey, OutOfRange, Unsupported};
    if let Settling::End(Outcome { error: Some(error), .. }) = settling
        && let AccessDenied | InvalidInput | InvalidKey | OutOfRange | Unsupported = error.kind()
    {
        report(error);
    }
}

unsafe fn unpack(&[.., unpacking]: &[usize; 3], settling: Settling<'_>) {
    let unpacking = unpacking as *mut Unpacking;
    // SAFETY: `equip` left it there, and the hook's runs do not overlap. Only a part is not the last.
    unsafe {
        match settling {
            Settling::Part(len) => (*unpacking).advance(len),
            Settling::End(outcome) => Box::from_raw(unpacking).settle(outcome),
            Settling::Abandoned => Box::from_raw(unpacking).abandon(),
        }
    }
}

unsafe fn notify_send(
    handle: *mut u8,
    (callback, data): (usize, usize),
    failure: Option<ErrorKind>,
    _: (u64, usize),
) {
    // SAFETY: the caller's callback, of the type that this operation takes.
    unsafe {
        if let Some(callback) = transmute::<usize, ucp_send_nbx_callback_t>(callback) {
            callback(handle.cast(), code_of(failure), data as _);
        }
    }
}

#[inline(always)]
pub unsafe fn notify_tag(
    handle: *mut u8,
    (callback, data): (usize, usize),
    failure: Option<ErrorKind>,
    (sender_tag, length): (u64, usize),
) {
    let mut info = ucp_tag_recv_info_t { sender_tag, length };
    // SAFETY: the caller's callback, of the type that this operation takes.
    unsafe {
        if let Some(callback) = transmute::<usize, ucp_tag_recv_nbx_callback_t>(callback) {
            callback(handle.cast(), code_of(failure), &raw mut info, data as _);
        }
    }
}

unsafe fn notify_length(
    handle: *mut u8,
    (callback, data): (usize, usize),
    failure: Option<ErrorKind>,
    (_, length): (u64, usize),
) {
    // SAFETY: the caller's callback, of the type that this operation takes.
    unsafe {
        if let Some(callback) = transmute::<usize, ucp_stream_recv_nbx_callback_t>(callback) {
            callback(handle.cast(), code_of(failure), length, data as _);
        }
    }
}

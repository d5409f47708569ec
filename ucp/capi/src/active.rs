//! Active messages.

use crate::handle::{Handle, ucp_ep_h, ucp_worker_h};
use crate::operation::{Operation, Params};
use crate::status::{guard, status, status_ptr};
use crate::{abi::*, endpoint};
use std::ffi::{c_uint, c_void};
use std::ptr::{NonNull, null, null_mut};
use ucp::raw::{ActiveMessage, ActiveSend, Delivery};
use ucs::{Result, bail, error, log};

/// A function of the caller's, and its first argument.
#[derive(Clone, Copy)]
pub struct Handler(Function, *mut c_void);

#[derive(Clone, Copy)]
enum Function {
    Old(ucp_am_callback_t),
    New(ucp_am_recv_callback_t),
}

pub fn deliver(worker: ucp_worker_h, message: ActiveMessage) -> Option<ActiveMessage> {
    let (id, len, is_eager) = (message.id(), message.data_len(), message.data().is_some());
    let handler = worker.audience().handlers.get(usize::from(id)).copied().flatten();
    let wants_reply = u32::from(message.flags()) & UCP_AM_SEND_FLAG_REPLY != 0;
    let reply_ep =
        if wants_reply { endpoint::for_reply(worker, message.endpoint()) } else { Handle::NULL };
    let header_len = message.header().len();
    let header = if header_len > 0 { message.header().as_ptr().cast() } else { null() };
    // SAFETY: the caller's handlers, with no lock held. The message outlives the call.
    worker.descriptors.lend(&worker.raw, message, |data| unsafe {
        let answer = match handler {
            Some(Handler(Function::New(Some(function)), arg)) => {
                let kind =
                    if is_eager { UCP_AM_RECV_ATTR_FLAG_DATA } else { UCP_AM_RECV_ATTR_FLAG_RNDV };
                let fields = if wants_reply { UCP_AM_RECV_ATTR_FIELD_REPLY_EP } else { 0 };
                let param = ucp_am_recv_param_t { recv_attr: kind | fields, reply_ep };
                function(arg, header, header_len, data.cast(), len, &param)
            }
            Some(Handler(Function::Old(Some(function)), arg)) if is_eager => {
                function(arg, data.cast(), len, reply_ep, UCP_CB_PARAM_FLAG_DATA)
            }
            _ => complain(id, handler),
        };
        answer == UCS_INPROGRESS
    })
}

#[cold]
fn complain(id: u16, handler: Option<Handler>) -> ucs_status_t {
    let why = match handler {
        Some(Handler(Function::Old(Some(_)), _)) => {
            "a rendezvous needs a handler from ucp_worker_set_am_recv_handler"
        }
        _ => "it has no handler",
    };
    log!(Warn, "an active message with id {id} is dropped: {why}");
    UCS_OK
}

#[inline(always)]
fn checked_id(id: c_uint) -> Result<u16> {
    id.try_into()
        .map_err(|_| error!(InvalidInput, "an active message's id is at most 65535, not {id}"))
}

fn set_handler(worker: ucp_worker_h, id: u16, handler: Handler) -> Result<()> {
    let (handlers, index) = (&mut worker.audience().handlers, usize::from(id));
    handlers.resize(handlers.len().max(index + 1), None);
    handlers[index] = Some(handler);
    Ok(())
}

/// Sets the handler for an id, or removes it if `cb` is null. Messages always come whole, and a
/// handler may always keep the data by returning `UCS_INPROGRESS`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_set_am_recv_handler(
    worker: ucp_worker_h,
    param: *const ucp_am_handler_param_t,
) -> ucs_status_t {
    // SAFETY: the mask names the fields that exist.
    status(|| unsafe {
        let id = checked_id(require!(param.id if UCP_AM_HANDLER_PARAM_FIELD_ID))?;
        let function = Function::New(require!(param.cb if UCP_AM_HANDLER_PARAM_FIELD_CB));
        let arg = get!(param.arg if UCP_AM_HANDLER_PARAM_FIELD_ARG).unwrap_or_default();
        set_handler(worker, id, Handler(function, arg))
    })
}

/// Deprecated: use `ucp_worker_set_am_recv_handler`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_set_am_handler(
    worker: ucp_worker_h,
    id: u16,
    cb: ucp_am_callback_t,
    arg: *mut c_void,
    _flags: u32,
) -> ucs_status_t {
    status(|| set_handler(worker, id, Handler(Function::Old(cb), arg)))
}

/// Sends an active message. The header is always copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_send_nbx(
    ep: ucp_ep_h,
    id: c_uint,
    header: *const c_void,
    header_length: usize,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract.
    unsafe {
        let params = Params::new(param);
        if let (Ok(id), 0, 0) =
            (id.try_into(), header_length, params.flags() & UCP_AM_SEND_FLAG_RNDV)
            && let Some(bytes) = params.plain_bytes((buffer, count), UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
            && let flags = (params.flags() & UCP_AM_SEND_FLAG_REPLY) as u16
            && ep.worker.raw.send_active_now(ep.id, id, flags, bytes.as_span())
        {
            return null_mut();
        }
        send_in_general(ep, id, (header, header_length), (buffer, count), param)
    }
}

#[inline(never)]
unsafe fn send_in_general(
    ep: ucp_ep_h,
    id: c_uint,
    (header, header_length): (*const c_void, usize),
    (buffer, count): (*const c_void, usize),
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller passes parameters and a header, and lends its data.
    status_ptr(|| unsafe {
        let (worker, params) = (&*ep.worker.raw, Params::new(param));
        let flags = params.flags();
        let message = ActiveSend {
            id: checked_id(id)?,
            flags: (flags & UCP_AM_SEND_FLAG_REPLY) as u16,
            header: match header_length {
                0 => &[],
                len => std::slice::from_raw_parts(header.cast(), len),
            },
            delivery: match flags & (UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV) {
                0 => Delivery::BySize,
                UCP_AM_SEND_FLAG_EAGER => Delivery::Eager,
                UCP_AM_SEND_FLAG_RNDV => Delivery::Rendezvous,
                _ => bail!(InvalidInput, "an active message is eager or a rendezvous, not both"),
            },
        };
        let buffer = params.data(buffer, count)?.outgoing()?;
        let operation = Operation::send(worker, params);
        operation.conclude_on(&ep, worker.send_active(ep.id, message, buffer, operation.prepare()))
    })
}

/// Deprecated: use `ucp_am_send_nbx`. This is always eager.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_send_nb(
    ep: ucp_ep_h,
    id: u16,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    cb: ucp_send_callback_t,
    flags: c_uint,
) -> ucs_status_ptr_t {
    let flags = flags & UCP_AM_SEND_REPLY | UCP_AM_SEND_FLAG_EAGER;
    let param = ucp_request_param_t::for_send(cb).with_datatype(datatype).with_flags(flags);
    // SAFETY: the same contract.
    unsafe { ucp_am_send_nbx(ep, id.into(), null(), 0, buffer, count, &param) }
}

/// Receives the data that a handler was given, in the handler or after keeping it, and releases
/// it. A rendezvous always returns a request, unless it fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: ucp_worker_h,
    data_desc: *mut c_void,
    buffer: *mut c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller passes parameters, gives up the descriptor, and lends its buffer.
    status_ptr(|| unsafe {
        let Some(descriptor) = NonNull::new(data_desc.cast()) else {
            bail!(InvalidInput, "the data descriptor is null");
        };
        let (raw, params) = (&*worker.raw, Params::new(param));
        let operation = Operation::receive(raw, params);
        let (buffer, request) = operation.landing(params.data(buffer, count)?)?;
        let read = |message: &mut _| raw.read_active(message, buffer, request);
        operation.conclude_with(worker.descriptors.give_up(raw, descriptor, read), |outcome| {
            if let Some(length) = params.recv_info().map(|it| it.length).filter(|it| !it.is_null())
            {
                *length = outcome.len;
            }
        })
    })
}

/// Releases the data that a handler has kept. The sender of a rendezvous sees success.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_data_release(worker: ucp_worker_h, data: *mut c_void) {
    if let Some(descriptor) = NonNull::new(data.cast()) {
        // SAFETY: the caller gives it up.
        guard((), || unsafe { worker.descriptors.give_up(&worker.raw, descriptor, |_| ()) });
    }
}

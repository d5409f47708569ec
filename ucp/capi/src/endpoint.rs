//! Endpoints: creating, closing and describing them.

use crate::endpoint_table::Table;
use crate::handle::{ucp_ep_h, ucp_worker_h};
use crate::operation::{Operation, Params, finish};
use crate::status::{guard, pointer_to, report, status, status_ptr};
use crate::worker::read_address;
use crate::{abi::*, sockaddr, text};
use libc::FILE;
use std::ffi::c_uint;
use std::sync::atomic::Ordering::Relaxed;
use ucp::raw::{EndpointInfo, Id, Opening, Request, Started};
use ucs::{Error, Result, bail, error};

/// The endpoint on which to answer an active message that came by `id`.
#[inline]
pub fn for_reply(worker: ucp_worker_h, id: Id) -> ucp_ep_h {
    let endpoints = &mut worker.audience().endpoints;
    endpoints.find(id).unwrap_or_else(|| {
        let _ = worker.raw.watch(id);
        endpoints.lend(worker, id)
    })
}

pub fn deliver_failure(worker: ucp_worker_h, id: Id, error: &Error) {
    let to_tell = worker.audience().endpoints.fail(id);
    let status = report(error);
    if let Some((handle, callback, argument)) = to_tell {
        // SAFETY: the caller's handler, with no lock held.
        unsafe { callback(argument, handle, status) };
    }
}

unsafe fn open(worker: ucp_worker_h, params: *const ucp_ep_params_t) -> Result<Id> {
    // SAFETY: the mask names the fields that exist, and a connection request is given up.
    unsafe {
        let flags = get!(params.flags if UCP_EP_PARAM_FIELD_FLAGS).unwrap_or(0);
        let request = get!(params.conn_request if UCP_EP_PARAM_FIELD_CONN_REQUEST);
        if let Some(caller) = request.and_then(|request| request.take()) {
            caller.accept(worker)
        } else if flags & UCP_EP_PARAMS_FLAGS_CLIENT_SERVER != 0 {
            let from = get!(params.local_sockaddr if UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR);
            let from = from.map(|from| sockaddr::read(from)).transpose()?;
            let server = sockaddr::read(require!(params.sockaddr if UCP_EP_PARAM_FIELD_SOCK_ADDR))?;
            let shows_id = flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0;
            worker.raw.call(server, from, if shows_id { worker.client_id } else { 0 })
        } else {
            let address = require!(params.address if UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
            let handler = get!(params.err_handler if UCP_EP_PARAM_FIELD_ERR_HANDLER);
            let opening = Opening {
                avoids_loopback: flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK != 0,
                is_prompt: handler.is_some_and(|handler| handler.cb.is_some()),
            };
            worker.raw.connect_as(&read_address(address)?, opening)
        }
    }
}

/// Applies the parameters that can also be changed later.
unsafe fn configure(
    endpoints: &mut Table,
    ep: ucp_ep_h,
    params: *const ucp_ep_params_t,
) -> Result<()> {
    // SAFETY: the mask names the fields that exist.
    let (user_data, handler, name) = unsafe {
        let name = get!(params.name if UCP_EP_PARAM_FIELD_NAME);
        (
            get!(params.user_data if UCP_EP_PARAM_FIELD_USER_DATA),
            get!(params.err_handler if UCP_EP_PARAM_FIELD_ERR_HANDLER),
            name.map(|name| Box::new(text::name(Some(name), "endpoint"))),
        )
    };
    // The handler's argument and the user data are one.
    let user_data = user_data.or(handler.map(|handler| handler.arg));
    if handler.is_some_and(|handler| handler.cb.is_some()) {
        // Only a connection can tell of the peer's death.
        ep.worker.raw.activate(ep.id)?;
        ep.worker.raw.watch(ep.id)?;
    }
    user_data.into_iter().for_each(|data| ep.user_data.store(data, Relaxed));
    if (handler.is_some() || name.is_some())
        && let Some(extras) = endpoints.extras_for(ep.id)
    {
        extras.on_failure = handler.map_or(extras.on_failure, |handler| handler.cb);
        extras.name = name.or(extras.name.take());
    }
    Ok(())
}

/// Creates an endpoint to a worker's address, to a listener, or by accepting a connection request.
/// It never waits: a peer that cannot be reached fails the endpoint later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_create(
    worker: ucp_worker_h,
    params: *const ucp_ep_params_t,
    ep_p: *mut ucp_ep_h,
) -> ucs_status_t {
    // SAFETY: the caller passes parameters and a place to write.
    status(|| unsafe {
        let mode = get!(params.err_mode if UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE);
        if mode.is_some_and(|mode| mode != UCP_ERR_HANDLING_MODE_NONE) {
            worker.handles_errors.store(true, Relaxed);
        }
        // Held meanwhile, or another thread's progress could meet half an endpoint.
        let endpoints = &mut worker.audience().endpoints;
        *ep_p = endpoints.hand_out(worker, open(worker, params)?);
        configure(endpoints, *ep_p, params)
    })
}

/// Changes an endpoint's error handler, user data or name, at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_modify_nb(
    ep: ucp_ep_h,
    params: *const ucp_ep_params_t,
) -> ucs_status_ptr_t {
    const FIXED: u64 = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_SOCK_ADDR;
    // SAFETY: the caller passes parameters.
    pointer_to(status(|| unsafe {
        if has!(params, FIXED) {
            bail!(InvalidInput, "an endpoint's peer cannot be changed");
        }
        with_handler_at_rest(ep, |endpoints| configure(endpoints, ep, params))
    }))
}

/// Makes a `change`, after which the caller may free what it had given to its error handler.
fn with_handler_at_rest<T>(ep: ucp_ep_h, change: impl FnOnce(&mut Table) -> T) -> T {
    let worker = ep.worker;
    let mut audience = worker.audience();
    let (had_handler, value) =
        (audience.endpoints.has_handler(ep.id), change(&mut audience.endpoints));
    drop(audience);
    if had_handler {
        worker.raw.outlast_callback();
    }
    value
}

/// Gives up the handle and the endpoint in one step, so that no reply can lend it anew in between.
fn close(ep: ucp_ep_h, force: bool, request: Request) -> Started {
    let (worker, id) = (ep.worker, ep.id);
    with_handler_at_rest(ep, |endpoints| {
        let has_failed = endpoints.has_failed(id);
        match worker.raw.is_shared() {
            true => endpoints.retire(id),
            false => endpoints.free(id),
        }
        match has_failed {
            true => worker.raw.close_failed(id, force, request),
            false => worker.raw.close(id, force, request),
        }
    })
}

/// Closes an endpoint once what it has queued has left, or at once with `UCP_EP_CLOSE_FLAG_FORCE`.
/// Neither waits for the peer to call progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_close_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller passes parameters.
    let params = unsafe { Params::new(param) };
    status_ptr(|| {
        let worker = ep.worker;
        let operation = Operation::send(&worker.raw, params);
        let force = params.flags() & UCP_EP_CLOSE_FLAG_FORCE != 0;
        operation.conclude(close(ep, force, operation.request()?))
    })
}

/// Deprecated: use `ucp_ep_close_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_close_nb(ep: ucp_ep_h, mode: c_uint) -> ucs_status_ptr_t {
    let flags = if mode == UCP_EP_CLOSE_MODE_FORCE { UCP_EP_CLOSE_FLAG_FORCE } else { 0 };
    // SAFETY: the same contract.
    unsafe { ucp_ep_close_nbx(ep, &ucp_request_param_t::NONE.with_flags(flags)) }
}

/// Deprecated: use `ucp_ep_close_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_disconnect_nb(ep: ucp_ep_h) -> ucs_status_ptr_t {
    // SAFETY: the same contract.
    unsafe { ucp_ep_close_nbx(ep, &ucp_request_param_t::NONE) }
}

/// Deprecated: closes an endpoint, and blocks until what it has queued has left.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_destroy(ep: ucp_ep_h) {
    status(|| {
        let worker = ep.worker;
        finish(&worker.raw, Ok(close(ep, false, worker.raw.request()?)))
    });
}

fn info(ep: ucp_ep_h) -> Result<EndpointInfo> {
    ep.worker.raw.endpoint_info(ep.id).ok_or_else(|| error!(Disconnected, "the endpoint is closed"))
}

/// Lists the endpoint's one transport.
unsafe fn list_transport(ep: ucp_ep_h, name: Option<&str>, list: *mut ucp_transports_t) {
    let mut known = ep.worker.transport_names.iter();
    let found = known.find(|(known, ..)| Some(*known) == name);
    // SAFETY: the caller says how many entries it has, and how much of each.
    unsafe {
        let found = found.filter(|_| (*list).num_entries > 0);
        (*list).num_entries = found.is_some().into();
        if let Some((_, transport, device)) = found {
            let fields = [transport.as_ptr(), device.as_ptr()];
            let count = fields.len().min((*list).entry_size / size_of_val(&fields[0]));
            fields.as_ptr().copy_to((*list).entries.cast(), count);
        }
    }
}

/// Reports an endpoint's attributes. Only one that was made through a listener has socket addresses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_query(ep: ucp_ep_h, attr: *mut ucp_ep_attr_t) -> ucs_status_t {
    const SOCKETS: u64 = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
    // SAFETY: the mask names the fields that exist.
    guard(UCS_ERR_IO_ERROR, || unsafe {
        let Ok(info) = info(ep) else { return UCS_ERR_NOT_CONNECTED };
        let name = ep.worker.audience().endpoints.name(ep.id);
        let unnamed = || text::name(None, &format!("{:p}", ep.as_ptr()));
        set!(attr.name if UCP_EP_ATTR_FIELD_NAME => name.unwrap_or_else(unnamed));
        set!(attr.user_data if UCP_EP_ATTR_FIELD_USER_DATA => ep.user_data.load(Relaxed));
        if has!(attr, UCP_EP_ATTR_FIELD_TRANSPORTS) {
            list_transport(ep, info.likely_transport, &raw mut (*attr).transports);
        }
        let Some((local, remote)) = info.socket_addresses else {
            return if has!(attr, SOCKETS) { UCS_ERR_NOT_CONNECTED } else { UCS_OK };
        };
        set!(attr.local_sockaddr if UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR => sockaddr::storage(local));
        set!(attr.remote_sockaddr if UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR => sockaddr::storage(remote));
        UCS_OK
    })
}

/// Estimates the seconds that a message takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_evaluate_perf(
    ep: ucp_ep_h,
    param: *const ucp_ep_evaluate_perf_param_t,
    attr: *mut ucp_ep_evaluate_perf_attr_t,
) -> ucs_status_t {
    // SAFETY: the masks name the fields that exist.
    status(|| unsafe {
        let size = require!(param.message_size if UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE);
        let (used, all) = (info(ep)?.likely_transport, ep.worker.raw.transports());
        let transport = all.iter().find(|it| Some(it.name) == used);
        let Some(limits) = transport.map(|it| it.capabilities) else {
            bail!(NoDevice, "the worker has no transport");
        };
        let costs = limits.get.into_iter().chain([limits.send]);
        let nanos = costs
            .map(|cost| cost.fixed + cost.per_byte * size as f64)
            .fold(f64::INFINITY, f64::min);
        set!(attr.estimated_time if UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME => nanos / 1e9);
        Ok(())
    })
}

/// Describes an endpoint: its transport, why that was chosen, and what it is waiting for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_print_info(ep: ucp_ep_h, stream: *mut FILE) {
    // SAFETY: the caller passes an open stream.
    guard((), || unsafe { text::print_as_comment(stream, &ep.worker.raw.dump(Some(ep.id))) });
}

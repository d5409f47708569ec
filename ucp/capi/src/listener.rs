//! Listeners, and the requests of the clients that call them.

use crate::handle::{Handle, ucp_conn_request_h, ucp_listener_h, ucp_worker_h};
use crate::status::{guard, report, status};
use crate::{abi::*, sockaddr};
use std::ffi::c_void;
use std::net::SocketAddr;
use ucp::raw::{ConnectionRequest, Id};
use ucs::{Result, bail};

pub struct Listener {
    worker: ucp_worker_h,
    id: Id,
    address: SocketAddr,
}

/// A client that waits to be accepted or rejected.
pub struct Caller {
    recipient: ucp_worker_h,
    request: ConnectionRequest,
}

impl Caller {
    pub fn accept(self, worker: ucp_worker_h) -> Result<Id> {
        worker.raw.accept(&self.recipient.raw, &self.request)
    }
}

/// What a listener does with a client.
#[derive(Clone, Copy)]
pub enum Welcome {
    Accept(unsafe extern "C" fn(crate::handle::ucp_ep_h, *mut c_void), *mut c_void),
    Ask(unsafe extern "C" fn(ucp_conn_request_h, *mut c_void), *mut c_void),
}

pub fn deliver(worker: ucp_worker_h, request: ConnectionRequest) {
    let welcome = worker.audience().listeners.get(&request.listener).copied();
    let caller = Caller { recipient: worker, request };
    let accept = |caller: Caller| {
        let endpoints = &mut worker.audience().endpoints;
        caller.accept(worker).map(|id| endpoints.hand_out(worker, id))
    };
    match welcome {
        // SAFETY: the caller's handler, with no lock held.
        Some(Welcome::Ask(handler, arg)) => unsafe { handler(Handle::new(caller), arg) },
        Some(Welcome::Accept(handler, arg)) => match accept(caller) {
            // SAFETY: as above.
            Ok(ep) => unsafe { handler(ep, arg) },
            Err(error) => _ = report(&error),
        },
        None => worker.raw.reject(&request),
    }
}

/// Listens on a socket address. Progress passes each client to the one handler in `params`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_create(
    worker: ucp_worker_h,
    params: *const ucp_listener_params_t,
    listener_p: *mut ucp_listener_h,
) -> ucs_status_t {
    // SAFETY: the mask names the fields that exist, and the caller passes a place to write.
    status(|| unsafe {
        let at = sockaddr::read(require!(params.sockaddr if UCP_LISTENER_PARAM_FIELD_SOCK_ADDR))?;
        let accept = get!(params.accept_handler if UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER)
            .and_then(|handler| Some(Welcome::Accept(handler.cb?, handler.arg)));
        let ask = get!(params.conn_handler if UCP_LISTENER_PARAM_FIELD_CONN_HANDLER)
            .and_then(|handler| Some(Welcome::Ask(handler.cb?, handler.arg)));
        let Some(welcome) = accept.xor(ask) else {
            bail!(InvalidInput, "a listener needs either an accept_handler or a conn_handler");
        };
        // Held meanwhile, or another thread's progress could meet a client of no known listener.
        let mut audience = worker.audience();
        let (id, address) = worker.raw.listen(at)?;
        audience.listeners.insert(id, welcome);
        *listener_p = Handle::new(Listener { worker, id, address });
        Ok(())
    })
}

/// Stops listening. Connection requests that the handler has been given stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_destroy(listener: ucp_listener_h) {
    guard((), || {
        // SAFETY: the caller gives it up.
        let Some(listener) = (unsafe { listener.take() }) else { return };
        listener.worker.audience().listeners.remove(&listener.id);
        listener.worker.raw.close_listener(listener.id);
        listener.worker.raw.outlast_callback();
    });
}

/// Reports the address that a listener is bound to, with the port that it got.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_query(
    listener: ucp_listener_h,
    attr: *mut ucp_listener_attr_t,
) -> ucs_status_t {
    let address = sockaddr::storage(listener.address);
    // SAFETY: the mask names the fields that exist.
    unsafe { set!(attr.sockaddr if UCP_LISTENER_ATTR_FIELD_SOCKADDR => address) };
    UCS_OK
}

/// Turns a client down, and frees its request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_reject(
    _listener: ucp_listener_h,
    conn_request: ucp_conn_request_h,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller gives it up.
        let Some(caller) = (unsafe { conn_request.take() }) else {
            bail!(InvalidInput, "the connection request is null");
        };
        caller.recipient.raw.reject(&caller.request);
        Ok(())
    })
}

/// Reports where a client calls from, and the id that it shows, or zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_conn_request_query(
    conn_request: ucp_conn_request_h,
    attr: *mut ucp_conn_request_attr_t,
) -> ucs_status_t {
    let ConnectionRequest { client, client_id, .. } = conn_request.request;
    let address = sockaddr::storage(client);
    // SAFETY: the mask names the fields that exist.
    unsafe {
        set!(attr.client_address if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR => address);
        set!(attr.client_id if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID => client_id);
    }
    UCS_OK
}

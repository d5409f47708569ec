//! Passes a worker's events to the handlers that the caller has set.

use crate::handle::ucp_worker_h;
use crate::{active, endpoint, endpoint_table, listener};
use foldhash::HashMap;
use std::sync::OnceLock;
use ucp::raw::{self, ActiveMessage, ConnectionRequest, Id};
use ucs::Error;

/// Who hears of what.
#[derive(Default)]
pub struct Audience {
    /// By the id of the active message.
    pub handlers: Vec<active::Handler>,
    pub endpoints: endpoint_table::Table,
    pub listeners: HashMap<Id, listener::Welcome>,
}

/// Leads from the layer below, which is made first, to the caller's handle.
#[derive(Default)]
pub struct Dispatcher(OnceLock<ucp_worker_h>);

// SAFETY: the handle is used only inside the caller's own calls on that worker.
unsafe impl Send for Dispatcher {}
// SAFETY: as above.
unsafe impl Sync for Dispatcher {}

impl Dispatcher {
    pub fn serve(&self, worker: ucp_worker_h) {
        self.0.get_or_init(|| worker);
    }
}

impl raw::Handler for Dispatcher {
    fn active_message(&self, _: &raw::Worker, message: ActiveMessage) -> Option<ActiveMessage> {
        match self.0.get() {
            Some(&worker) => active::deliver(worker, message),
            None => Some(message),
        }
    }

    fn connection_request(&self, _: &raw::Worker, request: ConnectionRequest) {
        if let Some(&worker) = self.0.get() {
            listener::deliver(worker, request);
        }
    }

    fn endpoint_failed(&self, _: &raw::Worker, id: Id, error: Error) {
        if let Some(&worker) = self.0.get() {
            endpoint::deliver_failure(worker, id, &error);
        }
    }
}

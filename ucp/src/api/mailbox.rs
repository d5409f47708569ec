//! Where active messages and callers wait for the application to ask for them.

use crate::raw::{ActiveMessage, ConnectionRequest, Handler, Id, Worker};
use foldhash::HashMap;
use parking_lot::Mutex;
use std::collections::VecDeque;

#[derive(Default)]
pub struct Mailbox {
    messages: Mutex<HashMap<u16, VecDeque<ActiveMessage>>>,
    callers: Mutex<VecDeque<ConnectionRequest>>,
}

impl Mailbox {
    pub fn take_message(&self, id: u16) -> Option<ActiveMessage> {
        self.messages.lock().get_mut(&id)?.pop_front()
    }

    pub fn take_caller(&self, listener: Id) -> Option<ConnectionRequest> {
        let mut callers = self.callers.lock();
        let first = callers.iter().position(|caller| caller.listener == listener)?;
        callers.remove(first)
    }
}

impl Handler for Mailbox {
    fn active_message(&self, _: &Worker, message: ActiveMessage) -> Option<ActiveMessage> {
        self.messages.lock().entry(message.id()).or_default().push_back(message);
        None
    }

    fn connection_request(&self, _: &Worker, request: ConnectionRequest) {
        self.callers.lock().push_back(request);
    }
}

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

    fn connection_request(&self, worker: &Worker, request: ConnectionRequest) {
        let mut callers = self.callers.lock();
        // Another thread may have dropped the listener, and emptied its queue, since the event.
        match worker.is_listening(request.listener) {
            true => callers.push_back(request),
            false => worker.reject(&request),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Context, ErrorKind, Settings};
    use std::time::{Duration, Instant};

    #[test]
    fn a_caller_that_is_announced_as_its_listener_is_dropped_is_rejected() {
        let (mut settings, patience) = (Settings::default(), Duration::from_secs(60));
        settings.set("TLS", "shm").unwrap();
        let worker = Context::with_settings(&settings).unwrap().shared_worker().unwrap();
        let (raw, mailbox, start) = (worker.raw(), &worker.0.mailbox, Instant::now());
        let listener = worker.listen(([127, 0, 0, 1], 0).into()).unwrap();
        let client = worker.call(listener.local_address()).unwrap();
        while mailbox.callers.lock().is_empty() {
            worker.progress();
            assert!(start.elapsed() < patience);
        }
        let request = mailbox.callers.lock().pop_front().unwrap();
        drop(listener);
        mailbox.connection_request(raw, request);
        assert_eq!(client.failure().wait_timeout(patience).unwrap().kind(), ErrorKind::Rejected);
    }
}

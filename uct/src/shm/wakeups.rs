//! Waking a sleeping peer by its socket, even if the kernel lacks the memory at first.

use crate::Services;
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{self, SendFlags};
use std::sync::{Arc, Weak};
use std::time::Instant;
use ucs::fork::Fd;

/// The wake-ups that a worker's connections owe, each with since when. Nothing else would wake those peers.
pub struct Wakeups {
    owed: Mutex<Vec<(Weak<Fd>, Instant)>>,
    services: Arc<Services>,
}

impl Wakeups {
    pub fn new(services: &Arc<Services>) -> Arc<Self> {
        Arc::new(Self { owed: Mutex::default(), services: services.clone() })
    }

    pub fn send(&self, socket: &Arc<Fd>) {
        if !try_send(socket) {
            self.owed.lock().push((Arc::downgrade(socket), Instant::now()));
            self.services.service_soon();
        }
    }

    /// For the transport's `service`.
    pub fn retry(&self) {
        let mut owed = self.owed.lock();
        owed.retain(|(socket, _)| socket.upgrade().is_some_and(|socket| !try_send(&socket)));
        owed.last().into_iter().for_each(|&(_, since)| self.services.service_with_backoff(since));
    }
}

/// If the socket is full the peer is woken already; if it is broken we will hear.
fn try_send(socket: &Fd) -> bool {
    !matches!(net::send(socket, &[0], SendFlags::NOSIGNAL), Err(Errno::NOBUFS | Errno::NOMEM))
}

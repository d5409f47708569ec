//! A completion queue, and who is woken by it.
//!
//! While its owner is awake, the queue raises events only for solicited packets: handshakes,
//! resends and probes. Those bring the async thread, so they are answered while the owner
//! computes, and ordinary traffic costs no interrupts. For a sleeping owner, every completion
//! raises one.

use super::device::{Alert, BATCH, Completion, Notify};
use super::handles::StationHandle;
use crate::Services;
use ucs::poller::{Interest, Signal};
use ucs::{Result, log};

pub struct Inbox {
    pub station: StationHandle,
    /// This many polls reach everything that was in the queue before the first.
    pub polls_to_drain: usize,
    batch: [Completion; BATCH],
    /// Wakes a sleeper whose event the async thread took.
    wake: Signal,
    owner: Owner,
}

#[derive(PartialEq)]
enum Owner {
    Awake,
    Asleep,
    Woken,
}

impl Inbox {
    pub fn new(station: StationHandle, depth: usize, services: &Services) -> Result<Self> {
        let wake = Signal::new()?;
        services.data.add(&wake, 0, Interest::IN)?;
        services.data.add(station.events(), 0, Interest::IN)?;
        for source in [station.alerts(), station.events()] {
            services.control.add(source, 0, Interest::IN)?;
        }
        station.notify(Notify::Solicited);
        let polls_to_drain = depth.div_ceil(BATCH);
        let batch = [Completion::default(); BATCH];
        Ok(Self { station, polls_to_drain, batch, wake, owner: Owner::Awake })
    }

    /// Fetches the next completions, and returns how many there are.
    #[inline]
    pub fn poll(&mut self) -> usize {
        self.station.poll(&mut self.batch).min(BATCH)
    }

    /// Makes one that was fetched by itself the whole of the batch.
    pub fn hold(&mut self, completion: Completion) {
        self.batch[0] = completion;
    }

    /// One of those that the last poll fetched.
    #[inline]
    pub fn completion(&self, index: usize) -> Completion {
        self.batch[index]
    }

    /// Keeps those of the `count` that `keep` wants, in order, and returns how many.
    pub fn retain(&mut self, count: usize, mut keep: impl FnMut(Completion) -> bool) -> usize {
        let mut kept = 0;
        for completion in self.batch.into_iter().take(count).filter(|&it| keep(it)) {
            (self.batch[kept], kept) = (completion, kept + 1);
        }
        kept
    }

    pub fn arm(&mut self) {
        self.note_progress();
        if self.station.take_events() || self.owner != Owner::Asleep {
            self.station.notify(Notify::All);
        }
        self.owner = Owner::Asleep;
    }

    #[inline]
    pub fn note_progress(&mut self) {
        if self.owner == Owner::Woken {
            self.wake.take();
            self.owner = Owner::Awake;
        }
    }

    /// Consumes events on behalf of `service`, which must then drain the queue.
    pub fn listen_again(&mut self) {
        if self.station.take_events() {
            self.station.notify(Notify::Solicited);
            self.wake_owner();
        }
    }

    pub fn wake_owner(&mut self) {
        if self.owner == Owner::Asleep {
            self.wake.raise();
            self.owner = Owner::Woken;
        }
    }

    pub fn take_alerts(&self, services: &Services) -> Vec<Alert> {
        let alerts = self.station.take_alerts();
        // The descriptors of a device that has been removed stay ready for ever.
        if alerts.iter().any(|alert| matches!(alert, Alert::StationFailed(_))) {
            self.leave(services);
        }
        alerts
    }

    /// A job may keep the station beyond its transport, and nobody would consume their events.
    pub fn leave(&self, services: &Services) {
        services.data.remove(self.station.events());
        for source in [self.station.alerts(), self.station.events()] {
            services.control.remove(source);
        }
    }
}

/// What a transport has asked of its device.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// Messages that were one request and one doorbell each. The next three leave them out.
    pub lone: u64,
    pub messages: u64,
    pub requests: u64,
    pub doorbells: u64,
    pub send_completions: u64,
    pub receive_completions: u64,
    pub resends: u64,
    /// Those of the requests that went over a peer's paths.
    pub stripes: u64,
}

impl Tally {
    pub fn print(&self, name: &str) {
        let Self { send_completions, receive_completions, resends, stripes, .. } = self;
        let [messages, requests, doorbells] =
            [self.messages, self.requests, self.doorbells].map(|count| count + self.lone);
        if requests > 0 {
            log::print_line(format_args!(
                "device pid={} queue={name} messages={messages} requests={requests} \
                 doorbells={doorbells} send_completions={send_completions} \
                 receive_completions={receive_completions} resends={resends} stripes={stripes}",
                std::process::id(),
            ));
        }
    }
}

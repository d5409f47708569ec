//! Workers on a simulated network, which have no async thread and are handed the time.

use super::context::Context;
use crate::raw::{self, WorkerOptions};
use crate::{Settings, Worker};
use std::time::Instant;
use uct::{Identity, registry::Opened, sim::Network};

impl Context {
    pub(crate) fn simulated(settings: &Settings, transports: Vec<Opened>, number: u32) -> Self {
        Self(raw::Context::with_transports(settings, transports, number).unwrap())
    }
}

impl Worker {
    pub(crate) fn simulated(network: &Network, settings: &Settings, id: u32) -> Self {
        let context = Context::simulated(settings, network.transports(), id);
        let id = u64::from(id) << 32;
        let simulated = Some(Identity { worker: id, key: !id, host: id });
        // One of the masks that storms use.
        let is_fickle = Some((|mask| mask == 1) as fn(u64) -> bool);
        let options = WorkerOptions { simulated, is_fickle, ..Default::default() };
        Self::with_options(&context, options).unwrap()
    }

    /// Does what the async thread and a call of progress would.
    pub(crate) fn turn(&self, now: Instant) -> bool {
        self.raw().service(now);
        self.progress()
    }

    /// Ends it as the exit of its process would. Nothing else may refer to it.
    #[cfg(test)]
    pub(crate) fn exit(self) {
        assert_eq!(std::rc::Rc::strong_count(&self.0), 1);
        // SAFETY: no request is left, and the drop that follows finds nothing more to end.
        unsafe { self.0.raw.end(raw::Parting::Abrupt) };
    }
}

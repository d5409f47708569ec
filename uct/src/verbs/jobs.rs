//! Slow calls, made outside the worker's lock.

use crate::Services;
use std::sync::{Arc, mpsc};

/// Jobs that each end in a `T`, for `service` to pick up.
pub struct Jobs<T> {
    services: Arc<Services>,
    finish: mpsc::Sender<T>,
    finished: mpsc::Receiver<T>,
}

impl<T: Send + 'static> Jobs<T> {
    pub fn new(services: &Arc<Services>) -> Self {
        let (finish, finished) = mpsc::channel();
        Self { services: services.clone(), finish, finished }
    }

    pub fn run(&self, job: impl FnOnce() -> T + Send + 'static) {
        let finish = self.finish.clone();
        // If the transport is gone, so is the need for the result.
        self.services.run_unlocked(move || drop(finish.send(job())));
    }

    /// For one that may wait for the network.
    pub fn run_blocking(&self, job: impl FnOnce() -> T + Send + 'static) {
        let finish = self.finish.clone();
        self.services.run_blocking(move || drop(finish.send(job())));
    }

    /// For what is slow to drop.
    pub fn discard(&self, value: impl Send + 'static) {
        self.services.run_unlocked(move || drop(value));
    }

    pub fn take_finished(&self) -> Vec<T> {
        self.finished.try_iter().collect()
    }
}

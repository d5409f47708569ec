//! The [storm](super::storm) in real time, on the transports that are shipped. A seed repeats the
//! operations and the faults, but not their timing.

use super::storm::{Ground, choose_settings, run_storms};
use crate::{Context, Settings, Worker};

/// Shared memory and TCP on loopback, or else the transports and devices that the environment names.
struct Host {
    is_chosen: bool,
    /// Whether a worker arms at each turn, as if to sleep, and so soon stops relying on its targets.
    is_drowsy: bool,
}

impl Ground for Host {
    fn draw(_: u64, random: &mut fastrand::Rng, settings: &mut Settings) -> Self {
        let is_chosen = std::env::var_os("UCX_NET_DEVICES").is_some();
        if is_chosen {
            *settings = Settings::from_env().unwrap();
        }
        let own: [(&str, &[&str]); 3] = [
            ("TLS", &["shm", "shm,self", "tcp", "tcp,self"]),
            ("NET_DEVICES", &["lo"]),
            ("SHM_RING_SIZE", &["auto", "64K"]),
        ];
        choose_settings(random, settings, if is_chosen { &[] } else { &own });
        Self { is_chosen, is_drowsy: !is_chosen && random.bool() }
    }

    fn worker(&mut self, settings: &Settings, _: &mut fastrand::Rng) -> Worker {
        Context::with_settings(settings).and_then(|context| context.worker()).unwrap()
    }

    fn is_refusal_fatal(&self) -> bool {
        self.is_chosen
    }

    fn serve(&mut self, worker: &Worker) {
        if self.is_drowsy {
            worker.arm().unwrap();
        }
    }
}

#[test]
fn every_request_ends_and_every_byte_agrees_with_the_model() {
    run_storms::<Host>(100);
}

//! `shm`: processes on one host, through a pair of rings in a sealed memfd.
//!
//! The memfd is passed over a Unix socket, which then carries wake-ups and tells of the peer's
//! death. A killed sender spoils only its own ring, and nothing has a name that could collide.

mod allocation;
mod answering;
mod channel;
mod costs;
#[cfg(all(any(test, all(fuzzing, feature = "conformance")), not(ferrule_loom)))]
pub(crate) mod fuzz;
mod loan;
#[cfg(all(test, ferrule_loom))]
mod loom_models;
mod mapped;
mod places;
mod process;
mod ring;
mod ring_sizes;
mod shared_copy;
mod transport;
mod unmaps;
mod wakeups;
mod yama;

pub use channel::Run;
pub use loan::{Lendable, Loan};
pub use transport::Shm;

use crate::{Domain, Services, SharedMemory, Transport, spelling::ATTACH};
use allocation::Allocation;
use ring_sizes::RingSizes;
use std::{path::PathBuf, sync::Arc};
use ucs::{OsContext, Result, barrier, log, processor::Design, settings::Values};
use unmaps::Unmaps;

/// What became of a message of one cache line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LineSent {
    /// It is on its way.
    Yes,
    /// It is written, but the peer may not be looking, and must be roused.
    Unnoticed,
    /// Nothing happened.
    No,
}

impl LineSent {
    /// The most bytes in such a message.
    pub const LONGEST: usize = ring::SHORT;
}

/// What a watch of the [inlined](crate::registry::Inlined) transport has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sighting {
    /// There was nothing to do.
    Nothing,
    /// There was a little, which has been done.
    Done,
    /// It takes a call of progress.
    Much,
}

impl Sighting {
    /// The most bytes in a message that a watch delivers.
    pub const LONGEST: usize = ring::SHORT + ring::LINE;
}

#[derive(Clone)]
struct Config {
    ring_sizes: RingSizes,
    directory: Option<PathBuf>,
    /// Whether a sleeping peer's heavy barrier reaches this process.
    light_barrier: bool,
    /// Whether cross-memory attach may be used, in either direction.
    attaches: bool,
    /// What keeps peers from it all the same.
    hindrance: Option<&'static str>,
    unmaps: Unmaps,
}

pub(crate) fn open(settings: &Values) -> Result<Arc<dyn Domain>> {
    let ring_sizes = RingSizes::new(settings.shm_ring_size.0, Design::here());
    let light_barrier = barrier::register(barrier::Scope::Host);
    if !light_barrier {
        log!(Info, "membarrier is refused, so each shared-memory send pays for a fence");
    }
    // The program may change its working directory.
    let directory = Some(&settings.shm_directory).filter(|path| !path.is_empty());
    let directory =
        directory.map(std::path::absolute).transpose().context("find FERRULE_SHM_DIR")?;
    let (attaches, unmaps) = (settings.transports.allows(&[ATTACH]), Unmaps::default());
    let hindrance =
        attaches.then(|| yama::admit_peers(settings.shm_ptrace.0 == Some(true))).flatten();
    hindrance.inspect(|hindrance| log!(Info, "{hindrance}"));
    Ok(Arc::new(Config { ring_sizes, directory, light_barrier, attaches, hindrance, unmaps }))
}

impl Domain for Config {
    fn devices(&self) -> Vec<String> {
        vec!["memory".into()]
    }

    fn details(&self) -> Vec<String> {
        let ring = self.ring_sizes.to_string();
        let handicaps = [
            (!self.light_barrier).then_some("membarrier is refused, so each send pays for a fence"),
            (!self.attaches)
                .then_some("UCX_TLS leaves out cma, so large messages are copied twice"),
            self.hindrance,
        ];
        [ring].into_iter().chain(handicaps.into_iter().flatten().map(String::from)).collect()
    }

    fn open(&self, services: &Arc<Services>) -> Result<Box<dyn Transport>> {
        Ok(Box::new(Shm::new(self.clone(), services)?))
    }

    fn note_unmap(&self, witness: u64) {
        self.unmaps.retire(witness);
    }

    unsafe fn allocate(
        &self,
        len: usize,
        at: Option<*mut u8>,
    ) -> Result<Option<Box<dyn SharedMemory>>> {
        // SAFETY: the caller's promise.
        Ok(Some(Box::new(unsafe { Allocation::new(len, at) }?)))
    }

    fn attach(&self, key: &[u8]) -> Option<Box<dyn SharedMemory>> {
        let tell = |why: &_| log!(Info, "a peer's region is not mapped: {why}");
        Some(Box::new(Allocation::attach(key).inspect_err(tell).ok()?))
    }
}

#[cfg(test)]
mod tests {
    use crate::conformance::{Fixture, Recorder, Rig};

    crate::conformance_tests!(Fixture::named("shm"));

    /// A writer that the barrier has passed by does not see that it should wake the reader.
    fn send_unannounced(kind: u8, is_found: impl Fn(&Recorder) -> bool) {
        let mut rig = Rig::new(&Fixture::named("shm"));
        let (near, _) = rig.connect(0);
        rig.send(near, &crate::Message::new(1, 0, &[], ucs::Span::EMPTY));
        rig.until("the first message", |rig| rig.far().sink.messages.len() == 1);
        rig.far().transport.arm();
        let writer: &mut dyn std::any::Any = &mut *rig.near().transport;
        let sent =
            writer.downcast_mut::<super::Shm>().unwrap().send_line(near, kind, 1, ucs::Span::EMPTY);
        assert_eq!(sent, super::LineSent::Unnoticed);
        assert!(!is_found(&rig.far().sink));
        rig.until_by("the second look", |rig| {
            rig.far().service_if_due();
            is_found(&rig.far().sink)
        });
    }

    #[test]
    fn a_record_that_comes_unannounced_as_its_reader_falls_asleep_is_found() {
        send_unannounced(1, |sink| sink.messages.len() == 2);
    }

    /// Only what the sink hears of wakes a sleeper.
    #[test]
    fn the_second_look_tells_even_of_a_record_that_is_no_message() {
        send_unannounced(super::channel::NUDGE, |sink| sink.advances > 0);
    }

    /// Or else the protocols would fail the endpoint, and drop what that caller has sent to it.
    #[test]
    fn a_caller_that_has_gone_is_heard_before_a_dial_to_it_fails() {
        let mut rig = Rig::new(&Fixture::named("shm"));
        rig.dial(0, |_, _| ()).unwrap();
        rig.until_by("the welcome", |rig| {
            rig.far().step();
            rig.near().step();
            !rig.near().sink.connected.is_empty()
        });
        let identity = rig.nodes.remove(0).services.identity;
        let listener = rig.far();
        assert!(listener.sink.accepted.is_empty());
        listener
            .transport
            .connect(crate::Target { identity, contact: &[], pairing: 0, call: None })
            .unwrap();
        // This reports a failed dial before any service could have heard the caller.
        listener.progress();
        rig.until("the dial's failure", |rig| !rig.far().sink.closed.is_empty());
        assert_eq!(rig.far().sink.accepted_before_close, 1);
    }
}

//! How connections end. The queue pair is halted, what had arrived is delivered, the queue pair
//! is destroyed or revived, and only then is the sink told.

use super::control::{Note, PRIVATE_RECEIVES};
use super::queue::{self, Queue};
use super::run::Run;
use super::{Connected, Finished, Item, State, conn};
use crate::verbs::device::Alert;
use crate::{Ending, Sink};
use std::collections::HashMap;
use std::time::{Duration, Instant};
use ucs::slab::Id;
use ucs::{Error, Result, error, log};

const WAKE_EVERY: Duration = Duration::from_millis(10);
/// How long a device has to say that a halted queue pair is flushed. Soft-RoCE never does.
const FLUSH_TIME: Duration = Duration::from_millis(20);

impl Connected {
    pub(super) fn begin_closing(&mut self, id: Id, ending: Ending) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        peer.is_closed = true;
        let queue = peer.queue.and_then(|queue| self.queues.get(queue));
        let is_busy = !peer.backlog.is_empty() || queue.is_some_and(|queue| queue.under_way() > 0);
        let reading = peer.paths.as_mut().filter(|paths| !paths.stripes.is_empty());
        match (ending, peer.state) {
            (Ending::Drain, State::Draining) => {}
            (Ending::Drain, State::Open) if is_busy || reading.is_some() => {
                peer.state = State::Draining;
                match reading {
                    Some(paths) => paths.owes_farewell = true,
                    None => self.push(id, Item::Farewell),
                }
                self.pump(id);
                self.draining.push(id);
                self.services.service_by(Instant::now() + WAKE_EVERY);
            }
            _ => self.end(id, None),
        }
    }

    /// A peer whose receive queue is full takes nothing more until somebody there looks.
    pub(super) fn wake_drain_targets(&mut self) {
        self.draining
            .retain(|&id| self.peers.get(id).is_some_and(|it| it.state == State::Draining));
        let now = Instant::now();
        if !self.draining.is_empty() {
            if now >= self.next_wake {
                self.draining.iter().for_each(|&id| self.control.tell(id, Note::Wake));
                self.next_wake = now + WAKE_EVERY;
            }
            self.services.service_by(self.next_wake);
        }
    }

    pub(super) fn end(&mut self, id: Id, why: Option<Error>) {
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.state != State::Ending) else {
            return;
        };
        peer.is_in_line = false;
        (peer.state, peer.failure) = (State::Ending, why);
        peer.control.take().into_iter().for_each(|control| self.control.hang_up(control));
        let pair =
            peer.queue.and_then(|queue| self.queues.get(queue)).map(|queue| queue.pair.clone());
        // A sound initiator with nothing on it is passed on as it is.
        let is_idle = |queue: &Id| {
            self.queues.get(*queue).is_some_and(|it| it.under_way() == 0 && !it.has_failed)
        };
        let idle = peer.queue.take_if(|queue| self.dynamic.is_some() && is_idle(queue));
        let paths =
            Vec::from_iter(peer.paths.iter().flat_map(|it| it.pairs(&self.queues).cloned()));
        self.jobs.run(move || {
            pair.filter(|_| idle.is_none()).into_iter().chain(paths).for_each(|pair| pair.halt());
            Finished::Halted(id)
        });
        idle.into_iter().for_each(|initiator| self.pass_on(initiator));
    }

    pub(super) fn take_result(&mut self, finished: Finished, sink: &mut dyn Sink) {
        let (id, result) = match finished {
            Finished::Made(id, queue) => {
                (id, self.install(id, queue, |this| this.control.tell(id, Note::Terms)))
            }
            Finished::MadeAndJoined(id, queue) => {
                (id, self.install(id, queue, |this| this.answer(id)))
            }
            Finished::Joined(id, joined) => (id, joined.map(|()| self.note_joined(id, sink))),
            Finished::PathsMade(id, made) => return self.offer_paths(id, made),
            Finished::PathsJoined(id, joined) => return self.note_paths_joined(id, joined),
            Finished::PathDestroyed(id, budget) => return self.bury_path(id, budget),
            Finished::Receives(more) => {
                if let Some(receives) = &mut self.shared_receives {
                    receives.complete(more);
                }
                return self.promise(self.promised);
            }
            Finished::Halted(id) => return self.halted.push((id, Instant::now() + FLUSH_TIME)),
            Finished::Released(id, remains) => return self.bury(id, Some(remains), sink),
        };
        if let Err(why) = result {
            log!(Warn, "cannot connect a queue pair on {}: {why}", self.device.port().name);
            self.end(id, Some(error!(Unreachable, "{why}")));
        }
    }

    /// Releases the halted peers whose queue pairs hold no shared receive, which destroying one
    /// would lose. The completion queue must have been drained since the alerts were taken.
    pub(super) fn release_flushed(&mut self, sink: &mut dyn Sink) -> usize {
        let (now, before) = (Instant::now(), self.halted.len());
        let shares_receives = self.shared_receives.is_some() && self.dynamic.is_none();
        for (id, deadline) in std::mem::take(&mut self.halted) {
            let queue = self.peers.get(id).and_then(|peer| self.queues.get(peer.queue?));
            if shares_receives && queue.is_some_and(|queue| !queue.is_flushed) && now < deadline {
                self.halted.push((id, deadline));
                self.services.service_by(deadline);
            } else {
                self.release(id, sink);
            }
        }
        before - self.halted.len()
    }

    fn release(&mut self, id: Id, sink: &mut dyn Sink) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        let Some(queue) = peer.queue.take().and_then(|queue| self.queues.remove(queue)) else {
            return self.bury(id, None, sink);
        };
        let paths = peer.paths.as_mut().map_or(Vec::new(), |it| it.take_all(&mut self.queues));
        let budget = paths.iter().chain([&queue]).map(Queue::under_way).sum::<usize>()
            + queue.receives.as_ref().map_or(0, |_| PRIVATE_RECEIVES);
        let Queue { pair, receives, flights, .. } = queue;
        let is_initiator = self.dynamic.is_some();
        self.jobs.run(move || {
            let revived =
                is_initiator.then(|| pair.revive().map(|()| Queue::new(pair.clone(), None)));
            drop((pair, paths));
            drop(receives);
            Finished::Released(id, Remains { flights: flights.into(), budget, revived })
        });
    }

    fn bury(&mut self, id: Id, remains: Option<Remains>, sink: &mut dyn Sink) {
        if let Some(Remains { flights, budget, revived }) = remains {
            for mut flight in flights {
                flight.recycle(&mut self.buffers, &self.services);
            }
            self.budget += budget;
            match revived {
                Some(Ok(initiator)) => {
                    let initiator = queue::adopt(&mut self.queues, initiator);
                    self.pass_on(initiator);
                }
                // A device that cannot reset a queue pair is past use.
                Some(Err(why)) => self.break_down(&why),
                None => {}
            }
        }
        let Some(mut peer) = self.peers.remove(id) else { return };
        peer.report_sent(id, sink);
        self.berth.evict(conn(id));
        self.departed += 1;
        self.promise(self.promised - peer.credits.window() as usize - 1);
        let mut pins = Vec::from_iter(peer.paths.into_iter().flat_map(|it| it.stripes.into_pins()));
        for item in peer.backlog {
            match item {
                Item::Packet { buffer, .. }
                | Item::Puts(Run { buffer, .. })
                | Item::Gets(Run { buffer, .. }) => self.buffers.put(buffer),
                Item::Access(access) => pins.extend(access.pin),
                Item::Farewell | Item::Report => {}
            }
        }
        let exposures = self.exposures.ids_where(|exposed| exposed.peer == id);
        if let Some(dynamic) = self.dynamic.as_ref().filter(|_| !exposures.is_empty()) {
            dynamic.pledging.pledges.revoke(conn(id));
        }
        pins.extend(exposures.into_iter().filter_map(|id| Some(self.exposures.remove(id)?.pin)));
        pins.into_iter().for_each(|pin| pin.release(&self.services));
        // The sink has never heard of a caller whose wireup failed.
        if peer.caller.is_none() {
            sink.closed(conn(id), peer.failure.filter(|_| !peer.is_closed).map_or(Ok(()), Err));
        }
    }

    pub(super) fn take_alerts(&mut self) {
        let target = self.dynamic.as_ref().map(|dynamic| dynamic.target.number());
        // Every halted pair raises one, so they share one search.
        let mut by_number: Option<HashMap<u32, Id>> = None;
        for alert in self.inbox.take_alerts(&self.services) {
            let (pair, failure) = match alert {
                Alert::StationFailed(why) => {
                    self.break_down(&why);
                    continue;
                }
                Alert::PairFailed(pair, why) => (pair, Some(why)),
                Alert::PairFlushed(pair) => (pair, None),
            };
            if let Some(target) = target {
                // An initiator's errors come as completions too. By now it may serve another peer.
                if let Some(why) = failure.filter(|_| pair == target) {
                    self.break_down(&why);
                }
                continue;
            }
            let numbered = || self.queues.iter().map(|(id, it)| (it.pair.number(), id)).collect();
            let Some(&id) = by_number.get_or_insert_with(numbered).get(&pair) else { continue };
            match (self.queues.get_mut(id), failure) {
                (Some(queue), None) => queue.is_flushed = true,
                (Some(&mut Queue { holder: Some(holder), is_path: true, .. }), Some(why)) => {
                    self.lose_path(holder, id, &why);
                }
                (Some(&mut Queue { holder: Some(holder), .. }), why) => self.end(holder, why),
                _ => {}
            }
        }
    }

    pub(super) fn break_down(&mut self, why: &Error) {
        self.broken = Some(why.clone());
        self.peers.ids_where(|_| true).into_iter().for_each(|id| self.end(id, Some(why.clone())));
    }
}

/// What is left of a queue that the device has let go of.
pub struct Remains {
    flights: Vec<queue::Flight>,
    /// The room in the completion queue that it had taken.
    budget: usize,
    revived: Option<Result<Queue>>,
}

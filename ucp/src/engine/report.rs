//! What a worker can tell about itself.

use super::link::{Awaited, Inflow, Link, Op};
use super::rendezvous::Transfer;
use super::{Engine, Protocol};
use std::fmt::{self, Write};
use std::net::SocketAddr;
use ucs::{Error, slab::Id};
use uct::registry::{Kind, Reach};

/// How many entries of each queue a dump lists.
const LISTED: usize = 16;

/// What an endpoint is doing.
#[derive(Clone, Debug)]
pub struct EndpointInfo {
    /// The name of its transport, once it has one.
    pub transport: Option<&'static str>,
    /// That, or until then the one that it will most likely have.
    pub likely_transport: Option<&'static str>,
    /// Why it has failed, if it has.
    pub failure: Option<Error>,
    /// The local and the remote address, if it was made through a listener.
    pub socket_addresses: Option<(SocketAddr, SocketAddr)>,
}

/// What one of a worker's transports can do.
#[derive(Clone, Debug)]
pub struct TransportInfo {
    /// Its name.
    pub name: &'static str,
    /// Its limits and costs.
    pub capabilities: uct::Capabilities,
    /// Each protocol in use, with the size from which it is.
    pub protocols: Vec<(usize, Protocol)>,
}

/// The messages that one transport has carried for a worker, the protocols' own included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The transport's name.
    pub transport: &'static str,
    /// How many have been sent.
    pub sent: u64,
    /// How many have been received.
    pub received: u64,
}

fn list(out: &mut String, title: &str, lines: impl Iterator<Item = String>) -> fmt::Result {
    let mut lines = lines.peekable();
    if lines.peek().is_some() {
        writeln!(out, "  {title}:")?;
    }
    lines.by_ref().take(LISTED).try_for_each(|line| writeln!(out, "    {line}"))?;
    match lines.count() {
        0 => Ok(()),
        more => writeln!(out, "    and {more} more"),
    }
}

impl Engine {
    pub fn transports(&self) -> impl Iterator<Item = TransportInfo> {
        self.carriers.iter().map(|carrier| TransportInfo {
            name: carrier.kind.name(),
            capabilities: carrier.capabilities,
            protocols: carrier.thresholds.table(),
        })
    }

    pub fn endpoint_info(&self, id: Id) -> Option<EndpointInfo> {
        let endpoint = self.state.endpoints.get(id)?;
        let link = endpoint.link.as_ref();
        let used = link.and_then(|link| link.wireup.transport);
        let likely = used
            .or_else(|| Some(link?.wireup.attempt?.transport))
            .or_else(|| self.candidates(&endpoint.address()?).pop())
            .or(self.carriers.len().checked_sub(1));
        let name = |index: usize| self.carriers[index].kind.name();
        Some(EndpointInfo {
            transport: used.map(name),
            likely_transport: likely.map(name),
            failure: link.and_then(|link| link.closing.failure.clone()),
            socket_addresses: link.and_then(|link| link.wireup.socket_addresses),
        })
    }

    pub fn traffic(&self) -> Vec<Traffic> {
        let count = |(index, carrier): (usize, &super::lane::Carrier)| {
            let links =
                self.state.endpoints.iter().filter_map(|(_, endpoint)| endpoint.link.as_ref());
            let live =
                links.filter(|link| link.wireup.transport == Some(index) && !link.closing.is_over);
            let add = |(sent, received), link: &Link| (sent + link.sent, received + link.received);
            let (sent, received) = live.map(Box::as_ref).fold(carrier.retired_counts, add);
            Traffic { transport: carrier.kind.name(), sent, received }
        };
        self.carriers.iter().enumerate().map(count).collect()
    }

    /// Describes one endpoint, or the whole worker.
    pub fn dump(&self, only: Option<Id>) -> String {
        let mut out = String::new();
        // Writing to a string cannot fail.
        let _ = match only {
            Some(id) => self.dump_endpoint(&mut out, id),
            None => self.dump_worker(&mut out),
        };
        out
    }

    fn age(&self, since: u32) -> String {
        format!("for {:.1} s", self.state.hub.clock.seconds_since(since))
    }

    fn dump_worker(&self, out: &mut String) -> fmt::Result {
        let (hub, endpoints) = (&self.state.hub, &self.state.endpoints);
        let used = endpoints.ids_where(|endpoint| endpoint.link.is_some());
        writeln!(
            out,
            "worker {:016x}: {} endpoints, {} in use",
            self.state.worker,
            endpoints.len(),
            used.len()
        )?;
        for carrier in &self.carriers {
            let rows = carrier
                .thresholds
                .table()
                .into_iter()
                .map(|(from, how)| format!("{how} from {from} B"));
            writeln!(
                out,
                "  transport {}: {}",
                carrier.kind.name(),
                rows.collect::<Vec<_>>().join(", ")
            )?;
        }
        let (budget, events) = (&hub.budget, hub.events.len());
        writeln!(
            out,
            "  buffering {} of {} B; {events} events wait for progress",
            budget.used, budget.limit
        )?;
        let posted = hub.posted.describe().map(|(tag, mask, len, since)| {
            format!("tag {tag:#x} mask {mask:#x}, up to {len} B, {}", self.age(since))
        });
        list(out, "posted receives", posted)?;
        let unexpected = hub.unexpected.iter();
        let unexpected = unexpected
            .map(|(_, (tag, it))| format!("tag {tag:#x}, {} B, {}", it.len(), self.age(it.since)));
        list(out, "unexpected messages", unexpected)?;
        used.into_iter().try_for_each(|id| self.dump_endpoint(out, id))
    }

    fn dump_endpoint(&self, out: &mut String, id: Id) -> fmt::Result {
        let Some(endpoint) = self.state.endpoints.get(id) else {
            return writeln!(out, "endpoint: closed");
        };
        write!(out, "endpoint to worker {:016x}: ", endpoint.peer.worker)?;
        let Some(link) = &endpoint.link else { return writeln!(out, "not used yet") };
        let name = |index: usize| self.carriers[index].kind.name();
        match (&link.closing.failure, link.wireup.transport, link.wireup.attempt) {
            (Some(failure), ..) => writeln!(out, "failed: {failure}")?,
            (None, Some(index), _) => writeln!(out, "connected over {}", name(index))?,
            (None, None, Some(route)) => {
                writeln!(out, "connecting over {}", name(route.transport))?
            }
            (None, None, None) => writeln!(out, "waiting for the peer to connect")?,
        }
        match link.wireup.reasons() {
            _ if link.wireup.untried.is_none() => {
                writeln!(out, "  chosen by the peer, which called first")?
            }
            reasons if reasons.is_empty() => {
                writeln!(out, "  chosen as the best transport that both have{}", self.better(id))?
            }
            reasons => writeln!(out, "  chosen after {reasons}")?,
        }
        let (sent, received, credit) = (link.sent, link.received, link.credit);
        let held = if link.hold.is_some() { "; its credit is withheld" } else { "" };
        writeln!(out, "  {sent} messages sent, {received} received; {credit} B of credit{held}")?;
        let queued = link.backlog.iter().map(|op| match op {
            Op::Send(send) => {
                format!("{:?} send, tag {:#x}, {} B", send.class, send.word, send.buffer.len())
            }
            Op::Access(access) => {
                format!("{:?} at {:#x}, {} B", access.action, access.address, access.buffer.len())
            }
            Op::Notice(_) => "wireup".into(),
            Op::Answers => "answers".into(),
            Op::Fence => "fence".into(),
            Op::Flush(_) | Op::PassedFlush(..) => "flush".into(),
            Op::Close(_) => "close".into(),
        });
        list(out, &format!("queued {}", self.age(link.busy_since)), queued)?;
        let awaited = link.awaited.iter().map(|(_, awaited)| match awaited {
            Awaited::Offered(it) => format!(
                "send, tag {:#x}, {} B, unreceived {}",
                it.tag,
                it.buffer.len(),
                self.age(it.since)
            ),
            Awaited::Transfer(it) => self.describe(it),
            Awaited::Receipt(it) => format!("payload, {} B, sent uncopied and unread", it.len),
            Awaited::Reply { send: Some((tag, len, since)), .. } => {
                format!("synchronous send, tag {tag:#x}, {len} B, unmatched {}", self.age(*since))
            }
            Awaited::Reply { .. } => "flush, put or atomic, unanswered".into(),
            Awaited::Device { .. } | Awaited::DeviceKeeping { .. } => {
                "put, get or atomic, with the device".into()
            }
        });
        let arriving = match &link.inflow {
            Inflow::Receive(it) => Some(self.describe(it)),
            _ => None,
        };
        let leaving = link
            .pushes
            .iter()
            .chain(&link.unfed)
            .map(|it| format!("payload, {} of {} B", it.sent, it.len));
        list(out, "waiting for the peer", awaited.chain(arriving).chain(leaving))?;
        match (link.stream.bytes.len(), link.stream.reads.len()) {
            (0, 0) => Ok(()),
            (unread, reads) => {
                writeln!(out, "  stream: {unread} B unread, {reads} receives posted")
            }
        }
    }

    /// Why the transports before an endpoint's own, which never came into question, did not.
    fn better(&self, id: Id) -> String {
        let Some(endpoint) = self.state.endpoints.get(id) else { return String::new() };
        let chosen = endpoint.link.as_ref().and_then(|link| link.wireup.transport).unwrap_or(0);
        let Some(address) = endpoint.address() else {
            return String::new();
        };
        let kinds = self.carriers[..chosen].iter().map(|carrier| carrier.kind);
        let explain = |kind: &Kind| match kind.name() {
            name if !kind.reach.covers(self.services.identity, address.identity()) => {
                format!(" ({name} does not reach another host)")
            }
            name if address.contacts().all(|(id, _)| id != kind.id) => {
                format!(" (the peer has no {name})")
            }
            name => format!(" ({name} was crowded, or the peer's call came first)"),
        };
        kinds.filter(|kind| kind.reach != Reach::Worker).map(explain).collect()
    }

    fn describe(&self, transfer: &Transfer) -> String {
        let Transfer { outcome, received, expected, since, .. } = transfer;
        let what = match transfer.is_get() {
            true => "get".into(),
            false => format!("receive, tag {:#x}", outcome.word),
        };
        format!("{what}, {received} of {expected} B, {}", self.age(*since))
    }
}

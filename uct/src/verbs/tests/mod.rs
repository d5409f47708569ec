//! The three transports on the simulated device.

mod faults;
mod many_peers;
mod memory;
mod paths;
mod restarts;

use super::Service;
use super::simulated::{Fabric, Model};
use crate::conformance::{Fixture, Node, Rig};
use crate::{Access, Conn, Message, Put, Remote};
use ucs::{Settings, SpanMut};

const SERVICES: [Service; 3] = [Service::Rc, Service::Ud, Service::Dc];

/// Ports of one fabric.
struct Lab {
    fabric: Fabric,
    service: Service,
    settings: Settings,
}

impl Lab {
    fn new(service: Service, overrides: &[(&str, &str)]) -> Self {
        Self { fabric: Fabric::default(), service, settings: Fixture::settings(overrides) }
    }

    fn lagging(self) -> Self {
        self.fabric.lag(1);
        self
    }

    fn port(&self, model: Model) -> Fixture {
        Fixture::new(self.fabric.plug(self.service, model, self.settings.values()).unwrap())
    }

    /// A node on a port of its own for each model.
    fn rig(&self, models: &[Model]) -> Rig {
        Rig { nodes: models.iter().map(|&model| Node::new(&*self.port(model).domain)).collect() }
    }

    /// It waits, since another test that makes room holds every cache of the process for a moment.
    fn assert_nothing_outlives(&self, mut rig: Rig, what: &str) {
        rig.nodes.clear();
        rig.until(what, |_| self.fabric.census() == Default::default());
    }
}

/// Connects the first node to node `index`.
fn connect_to(rig: &mut Rig, index: usize) -> (Conn, Conn) {
    let last = rig.nodes.len() - 1;
    rig.nodes.swap(index, last);
    let ends = rig.connect(0);
    rig.nodes.swap(index, last);
    ends
}

fn numbered(word: usize, body: &[u8]) -> Message<'_> {
    Message::new(1, word as u64, &[], body.into())
}

fn has_in_order(node: &Node, count: usize) -> bool {
    node.sink.messages.iter().map(|got| got.word).eq(0..count as u64)
}

macro_rules! conformance {
    ($($name:ident: $service:ident, $model:expr, $overrides:expr;)+) => {$(
        mod $name {
            use super::*;
            crate::conformance_tests!(Lab::new(Service::$service, $overrides).port($model));
        }
    )+};
}

conformance! {
    rc: Rc, Model::RICH, &[];
    rc_on_a_poor_device: Rc, Model::POOR, &[];
    rc_with_lossy_wireup: Rc, Model::RICH, &[("UD_LOSS_PERCENT", "30")];
    rc_without_coalescing: Rc, Model::RICH, &[("COALESCE", "n")];
    rc_with_paths: Rc, Model::RICH, &[("IB_NUM_PATHS", "3")];
    ud: Ud, Model::RICH, &[];
    ud_on_a_poor_device: Ud, Model::POOR, &[];
    ud_without_coalescing: Ud, Model::RICH, &[("COALESCE", "n")];
    ud_with_loss: Ud, Model::RICH, &[("UD_LOSS_PERCENT", "10")];
    dc: Dc, Model::RICH, &[];
    dc_with_one_initiator: Dc, Model { shared_receives: true, ..Model::POOR }, &[("DC_INITIATORS", "1")];
}

macro_rules! lagging {
    ($($name:ident: $service:ident;)+) => {$(
        mod $name {
            use super::*;
            crate::conformance_tests!(Lab::new(Service::$service, &[]).lagging().port(Model::RICH));
        }
    )+};
}

lagging! {
    rc_on_a_lagging_device: Rc;
    ud_on_a_lagging_device: Ud;
    dc_on_a_lagging_device: Dc;
}

macro_rules! accesses {
    ($($name:ident: $service:ident;)+) => {$(
        mod $name {
            use super::*;
            crate::conformance_tests!(
                Lab::new(Service::$service, &[("DC_INITIATORS", "1")]).port(Model::RICH);
                atomics_take_effect_in_order_and_return_the_old_value
                a_burst_of_gets_lands_each_in_its_place
                a_refused_get_in_a_burst_spoils_none_before_it
                a_put_past_the_region_fails_only_its_connection
            );
        }
    )+};
}

crate::conformance_tests!(
    Lab::new(Service::Rc, &[]).port(Model::RICH);
    cheap_puts_are_copied_and_reported_as_promised
    a_burst_of_puts_keeps_its_order_and_shares_reports
    cheap_puts_of_any_length_keep_their_order
);

#[test]
fn cheap_puts_need_no_inline_sends() {
    let fixture = Lab::new(Service::Rc, &[]).port(Model::POOR);
    crate::conformance::cases::cheap_puts_of_any_length_keep_their_order(&fixture);
}

#[test]
fn every_put_is_reported_if_either_device_lacks_empty_writes() {
    let lacking = Model { empty_writes: false, ..Model::RICH };
    for models in [[lacking, Model::RICH], [Model::RICH, lacking]] {
        let lab = Lab::new(Service::Rc, &[]);
        let ports = models.map(|model| lab.port(model).domain);
        let mut rig = Rig { nodes: ports.iter().map(|port| Node::new(&**port)).collect() };
        let mut byte = 0u8;
        let ((near, _), address) = (rig.connect(0), &raw mut byte as u64);
        // SAFETY: `byte` outlives the registration.
        let registration =
            unsafe { ports[1].register(SpanMut::new(address as _, 1), Access::ReadWrite) };
        let registration = registration.unwrap().unwrap();
        let to = Remote { address, base: address, key: registration.key() };
        assert_eq!(rig.near().transport.put_now(near, b"x"[..].into(), to, false), Put::Reported);
        rig.until("the report", |rig| rig.near().sink.put_reports == 1);
    }
}

accesses! {
    rc_accesses: Rc;
    dc_accesses: Dc;
}

//! `tcp`: one connection per pair, over IPv4 or IPv6.

mod frames;
#[cfg(any(test, all(fuzzing, feature = "conformance")))]
pub(crate) mod fuzz;
mod glances;
mod interfaces;
mod socket;
mod splice;
mod stream;
mod transport;

use crate::{Domain, Services, Transport, coalescing::Coalescing};
use interfaces::Interfaces;
use std::sync::Arc;
use ucs::Result;
use ucs::settings::{NameList, Ports, Time, Values};

#[derive(Clone)]
struct Config {
    wanted: NameList,
    interfaces: Interfaces,
    ports: Ports,
    keepalive: Time,
    zero_copy: bool,
    coalescing: Coalescing,
}

pub(crate) fn open(settings: &Values) -> Result<Arc<dyn Domain>> {
    let (wanted, ports) = (settings.net_devices.clone(), settings.tcp_ports.clone());
    let interfaces = Interfaces::find(&wanted)?;
    let coalescing = Coalescing::new(settings);
    let (keepalive, zero_copy) = (settings.keepalive(), settings.tcp_zero_copy);
    Ok(Arc::new(Config { wanted, interfaces, ports, keepalive, zero_copy, coalescing }))
}

impl Domain for Config {
    fn devices(&self) -> Vec<String> {
        self.interfaces.names()
    }

    fn details(&self) -> Vec<String> {
        self.interfaces.addresses()
    }

    fn open(&self, services: &Arc<Services>) -> Result<Box<dyn Transport>> {
        // Addresses come and go while a context lasts.
        let interfaces = Interfaces::find(&self.wanted).unwrap_or_else(|_| self.interfaces.clone());
        let config = Self { interfaces, ..self.clone() };
        Ok(Box::new(transport::Tcp::new(config, services)?))
    }
}

#[cfg(test)]
mod tests {
    crate::conformance_tests!(crate::conformance::Fixture::with("tcp", &[("NET_DEVICES", "lo")]));

    mod without_coalescing {
        const SETTINGS: &[(&str, &str)] = &[("NET_DEVICES", "lo"), ("COALESCE", "n")];
        crate::conformance_tests!(crate::conformance::Fixture::with("tcp", SETTINGS));
    }
}

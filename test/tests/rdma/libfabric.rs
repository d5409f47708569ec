//! The `efa` transport on libfabric's verbs provider, which like EFA demands registered memory.

use crate::DEVICE;
use uct::conformance::Fixture;

fn verbs() -> Fixture {
    // By default the provider wants a longer completion queue than Soft-RoCE can make.
    // SAFETY: the guest runs one test at a time, and Ferrule's threads do not read the environment.
    unsafe { std::env::set_var("FI_UNIVERSE_SIZE", "16") };
    Fixture::with("efa", &[("EFA_PROVIDER", "verbs"), ("NET_DEVICES", DEVICE)])
}

uct::conformance_tests!(verbs());

//! The `efa` transport on libfabric's verbs provider, which like EFA demands registered memory.

use crate::DEVICE;
use uct::conformance::Fixture;

/// By default the provider wants a longer completion queue than Soft-RoCE can make, and 64 MiB of
/// shared receives.
pub const VARIABLES: [(&str, &str); 3] =
    [("FI_OFI_RXM_USE_SRX", "1"), ("FI_UNIVERSE_SIZE", "16"), ("FI_OFI_RXM_MSG_RX_SIZE", "256")];

fn verbs() -> Fixture {
    for (name, value) in VARIABLES {
        // SAFETY: the guest runs one test at a time, and no other thread reads the environment.
        unsafe { std::env::set_var(name, value) };
    }
    Fixture::with("efa", &[("EFA_PROVIDER", "verbs"), ("NET_DEVICES", DEVICE)])
}

uct::conformance_tests!(verbs());

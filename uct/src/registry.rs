//! The one place that names transports, and the choice that `UCX_TLS` makes among them.

#[cfg(feature = "verbs")]
use crate::verbs::{self, Service};
use crate::{Domain, Identity};
use std::sync::Arc;
use ucs::settings::{NameList, Values};
use ucs::{Result, bail, headroom, log};

/// The one transport that is quick enough for a call through the trait to show. The protocols
/// keep it by its own type, so that its short path is compiled into theirs.
pub type Inlined = crate::shm::Shm;

/// A transport that this build knows.
#[derive(Debug)]
pub struct Kind {
    /// Marks its contact in an address. Never reused.
    pub id: u8,
    /// Its name, then UCX's other spellings for it.
    pub names: &'static [&'static str],
    /// What `ucp_context_print_info` calls it, which is what Open MPI looks for.
    pub ucx_name: &'static str,
    /// Which workers it can connect.
    pub reach: Reach,
    /// Whether it is used only when `UCX_TLS` lists it by name.
    pub on_request: bool,
    /// A worker that has this many connections on it prefers the next transport that works.
    pub max_peers: fn(&Values) -> usize,
    /// Whether even a transport that has its [`max_peers`](Self::max_peers) is better.
    pub is_last_resort: bool,
    /// Finds the devices that the settings allow. An error says why there are none, and what to do.
    pub open: fn(&Values) -> Result<Arc<dyn Domain>>,
}

impl Kind {
    /// The name that Ferrule prints.
    pub fn name(&self) -> &'static str {
        self.names[0]
    }

    /// Whether it goes through devices that `UCX_NET_DEVICES` names.
    pub fn is_network(&self) -> bool {
        self.reach == Reach::Network
    }

    /// A key by which to sort transports that are in the order of [`KINDS`], given how many
    /// connections this one has, made or under way. One that is crowded gives way to all but a last resort.
    pub fn rank(&self, peers: usize, settings: &Values) -> impl Ord + use<> {
        (self.is_last_resort, peers >= (self.max_peers)(settings))
    }
}

/// How far a transport goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// From a worker to itself.
    Worker,
    /// Within one host.
    Host,
    /// To other hosts as well.
    Network,
}

impl Reach {
    /// Whether it is worth trying between these two.
    pub fn covers(self, one: Identity, other: Identity) -> bool {
        match self {
            Self::Worker => one.worker == other.worker,
            Self::Host => one.may_share_host(other),
            Self::Network => true,
        }
    }
}

const LOCAL: Kind = Kind {
    id: 0,
    names: &[],
    ucx_name: "",
    reach: Reach::Host,
    on_request: false,
    max_peers: |_| usize::MAX,
    is_last_resort: false,
    open: |_| bail!(Unsupported, "it is not in this build; install its headers and run `make`"),
};
const NETWORK: Kind = Kind { reach: Reach::Network, ..LOCAL };
const RDMA: Kind = Kind {
    open: |_| {
        let packages = "libibverbs-dev, librdmacm-dev, libclang-dev, clang and pkg-config";
        bail!(Unsupported, "this build has no RDMA; install {packages}, and run `make`")
    },
    ..NETWORK
};

/// Best first. TCP is last, and its contact takes the room that is left in an address.
pub static KINDS: &[Kind] = &[
    Kind {
        id: 1,
        names: &["self"],
        ucx_name: "self",
        reach: Reach::Worker,
        open: crate::loopback::open,
        ..LOCAL
    },
    Kind {
        id: 2,
        names: &["shm", "sm", "mm", "posix", "sysv", "cma", "xpmem"],
        ucx_name: "posix",
        open: crate::shm::open,
        ..LOCAL
    },
    Kind {
        id: 3,
        names: &["rc", "rc_v", "rc_x", "rc_verbs", "rc_mlx5", "ib"],
        ucx_name: "rc_verbs",
        max_peers: |settings| settings.rc_max_peers.0 as usize,
        #[cfg(feature = "verbs")]
        open: |settings| verbs::open(Service::Rc, settings),
        ..RDMA
    },
    Kind {
        id: 5,
        names: &["dc", "dc_x", "dc_mlx5"],
        ucx_name: "dc_mlx5",
        on_request: true,
        #[cfg(feature = "verbs")]
        open: |settings| verbs::open(Service::Dc, settings),
        ..RDMA
    },
    Kind {
        id: 6,
        names: &["efa", "srd", "ib"],
        ucx_name: "srd",
        #[cfg(feature = "efa")]
        open: crate::efa::open,
        ..NETWORK
    },
    Kind {
        id: 4,
        names: &["ud", "ud_v", "ud_x", "ud_verbs", "ud_mlx5", "ib"],
        ucx_name: "ud_verbs",
        #[cfg(feature = "verbs")]
        open: |settings| verbs::open(Service::Ud, settings),
        ..RDMA
    },
    Kind {
        id: 7,
        names: &["tcp"],
        ucx_name: "tcp",
        is_last_resort: true,
        open: crate::tcp::open,
        ..NETWORK
    },
];

/// A transport, with its devices or the reason why it is not in use.
pub struct Opened {
    /// Which transport.
    pub kind: &'static Kind,
    /// Its devices.
    pub domain: Result<Arc<dyn Domain>>,
}

/// Fails if the settings name a transport that there is none of.
pub fn check_names(settings: &Values) -> Result<()> {
    crate::spelling::reduce(&settings.transports).map(drop)
}

/// Tries every transport that the settings allow. The result lists all, best first.
pub fn open(settings: &Values) -> Result<Vec<Opened>> {
    let transports = crate::spelling::reduce(&settings.transports)?;
    let settings = &Values { transports, ..settings.clone() };
    // A worker needs more than these anyway.
    headroom::check_descriptors(5)?;
    let listed = matches!(settings.transports, NameList::Only(_));
    let open_one = |kind: &'static Kind| {
        if !settings.transports.allows(kind.names) {
            bail!(NoDevice, "UCX_TLS leaves it out");
        } else if kind.on_request && !listed {
            bail!(NoDevice, "it is used only when UCX_TLS names it");
        }
        (kind.open)(settings)
    };
    let all: Vec<_> = KINDS.iter().map(|kind| Opened { kind, domain: open_one(kind) }).collect();
    for Opened { kind, domain } in all.iter().filter(|it| settings.transports.allows(it.kind.names))
    {
        match domain {
            Err(why) if listed && is_missed(kind, settings.transports.names(), &all) => {
                log!(Warn, "transport {} is not available: {why}", kind.name());
            }
            Err(why) => log!(Debug, "transport {} is not available: {why}", kind.name()),
            Ok(_) => {}
        }
    }
    check_devices(settings, &all)?;
    if let Some(port) = missed_port(settings, &all).filter(|_| !listed) {
        let reasons = reasons(settings, &all, |kind| kind.name() == "rc");
        log!(
            Warn,
            "{port} in UCX_NET_DEVICES is not usable ({reasons}); using tcp, which is slower"
        );
    }
    if let Some(name) = unasked_alternative(settings, &all).map(Kind::name) {
        log!(Warn, "{name} is used only when UCX_TLS names it; using tcp, which is slower");
    }
    if all.iter().all(|opened| opened.domain.is_err()) {
        bail!(NoDevice, "no transport is available ({})", reasons(settings, &all, |_| true));
    }
    Ok(all)
}

/// Whether `kind` is `listed` by a name that nothing answers to. `ib` stands for several.
fn is_missed(kind: &Kind, listed: &[String], all: &[Opened]) -> bool {
    let is_served = |name| all.iter().any(|it| it.domain.is_ok() && it.kind.names.contains(&name));
    listed.iter().any(|name| kind.names.contains(&&**name) && !is_served(name))
}

/// A list of devices may serve several kinds of host, so it fails only if none of it is here.
fn check_devices(settings: &Values, all: &[Opened]) -> Result<()> {
    let NameList::Only(wanted) = &settings.net_devices else { return Ok(()) };
    let usable = |opened: &&Opened| {
        opened.kind.is_network() && settings.transports.allows(opened.kind.names)
    };
    let mut network = all.iter().filter(usable).peekable();
    if network.peek().is_none() || network.any(|opened| opened.domain.is_ok()) {
        return Ok(());
    }
    let reasons = reasons(settings, all, Kind::is_network);
    bail!(NoDevice, "UCX_NET_DEVICES={} names no usable device ({reasons})", wanted.join(","))
}

/// An RDMA port that the settings name, if nothing but TCP is left to reach other hosts.
fn missed_port<'a>(settings: &'a Values, all: &[Opened]) -> Option<&'a String> {
    let NameList::Only(wanted) = &settings.net_devices else { return None };
    let is_wanted = settings.transports.allows(&["rc", "ib"]);
    let interfaces = last_resort(all).filter(|_| is_wanted)?.devices();
    wanted.iter().find(|name| name.contains(':') && !interfaces.contains(name))
}

/// What UCX would use in place of TCP where `UCX_TLS` avoids the rest of RDMA, as `^rc,ud` does.
fn unasked_alternative(settings: &Values, all: &[Opened]) -> Option<&'static Kind> {
    let list = &settings.transports;
    let avoids_only_some =
        matches!(list, NameList::Except(_)) && list.allows(&["ib"]) && !list.allows(&["rc"]);
    last_resort(all).filter(|_| avoids_only_some)?;
    let mut kinds = all.iter().map(|opened| opened.kind);
    kinds.find(|kind| kind.on_request && list.allows(kind.names) && (kind.open)(settings).is_ok())
}

/// TCP, if nothing better reaches other hosts.
fn last_resort(all: &[Opened]) -> Option<&Arc<dyn Domain>> {
    let best = all.iter().find(|it| it.kind.is_network() && it.domain.is_ok())?;
    best.domain.as_ref().ok().filter(|_| best.kind.is_last_resort)
}

fn reasons(settings: &Values, all: &[Opened], relevant: fn(&Kind) -> bool) -> String {
    let tried =
        all.iter().filter(|one| relevant(one.kind) && settings.transports.allows(one.kind.names));
    let reason =
        |one: &Opened| Some(format!("{}: {}", one.kind.name(), one.domain.as_ref().err()?));
    let reasons: Vec<_> = tried.rev().filter_map(reason).collect();
    if reasons.is_empty() { "UCX_TLS allows none".into() } else { reasons.join("; ") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowded_rc_gives_way_to_dc_or_ud_but_not_to_tcp() {
        let settings = Values::default();
        let best = |names: &[&str], peers| {
            let kinds = KINDS.iter().filter(|kind| names.contains(&kind.name()));
            kinds.min_by_key(|kind| kind.rank(peers, &settings)).unwrap().name()
        };
        let most = settings.rc_max_peers.0 as usize;
        assert_eq!(best(&["rc", "ud", "tcp"], most - 1), "rc");
        assert_eq!(best(&["rc", "ud", "tcp"], most), "ud");
        assert_eq!(best(&["rc", "ud"], most), "ud");
        assert_eq!(best(&["rc", "tcp"], most), "rc");
        assert_eq!([0, most].map(|peers| best(&["rc", "dc", "ud"], peers)), ["rc", "dc"]);
    }

    #[test]
    fn dc_is_suggested_only_where_ucx_would_fall_back_on_it() {
        static DC: Kind =
            Kind { names: &["dc"], on_request: true, open: crate::loopback::open, ..NETWORK };
        let all = [
            Opened { kind: &DC, domain: Err(ucs::error!(NoDevice, "not named")) },
            Opened { kind: KINDS.last().unwrap(), domain: (DC.open)(&Values::default()) },
        ];
        let is_suggested = |list| {
            let mut settings = ucs::Settings::default();
            settings.set("TLS", list).unwrap();
            unasked_alternative(settings.values(), &all).is_some()
        };
        assert!(is_suggested("^rc,ud"));
        assert_eq!(["all", "tcp", "^shm", "^ib", "^rc,ud,dc"].map(is_suggested), [false; 5]);
    }

    #[test]
    fn efa_is_not_missed_where_ib_has_found_another_transport() {
        let kind = |name| KINDS.iter().find(|kind| kind.name() == name).unwrap();
        let working =
            [Opened { kind: kind("rc"), domain: crate::loopback::open(&Values::default()) }];
        let misses_efa = |name: &str, all| is_missed(kind("efa"), &[name.into()], all);
        assert!(
            !misses_efa("ib", &working) && misses_efa("srd", &working) && misses_efa("ib", &[])
        );
    }
}

//! The table of settings.

use super::names::NameList;
use super::values::{
    Attempt, Auto, ByReach, Count, EfaStrictness, Mtu, Partition, Ports, RendezvousScheme,
    RingSize, Secret, Size, Time, Value, Within,
};
use crate::log::Level;
use std::time::Duration;

pub(super) struct Definition {
    pub name: &'static str,
    pub default: &'static str,
    pub ucx_names: &'static [&'static str],
    pub meaning: &'static str,
    pub assign: fn(&mut Values, &str) -> Result<(), String>,
    pub show: fn(&Values) -> String,
}

macro_rules! settings {
    ($($(#[doc = $meaning:literal])+ $name:ident $(ucx($($ucx:ident),+))? => $field:ident: $type:ty = $default:literal;)+) => {
        /// The value of every setting.
        #[derive(Clone, Debug, PartialEq)]
        pub struct Values {
            $($(#[doc = $meaning])+ pub $field: $type,)+
        }

        impl Default for Values {
            fn default() -> Self {
                Self { $($field: Value::parse($default).expect("a default is valid"),)+ }
            }
        }

        pub(super) const DEFINITIONS: &[Definition] = &[$(Definition {
            name: stringify!($name),
            default: $default,
            ucx_names: &[$($(stringify!($ucx)),+)?],
            meaning: concat!($($meaning),+),
            assign: |values, text| Value::parse(text).map(|value| values.$field = value),
            show: |values| values.$field.show(),
        },)+];
    };
}

settings! {
    /// The transports to use, such as `sm,self`, or after `^` those to avoid.
    TLS ucx(TLS) => transports: NameList = "all";
    /// The network devices to use, such as `eth0` or `mlx5_0:1`, or after `^` those to avoid.
    NET_DEVICES ucx(NET_DEVICES) => net_devices: NameList = "all";
    /// What is written to standard error: `error`, `warn`, `info` or `debug`.
    LOG_LEVEL ucx(LOG_LEVEL) => log_level: Level = "warn";
    /// Whether each worker prints its message counts when it ends.
    STATS => stats: bool = "n";
    /// Whether the async thread drives a worker whose owner is not calling progress.
    ASYNC_PROGRESS => async_progress: bool = "y";
    /// Whether progress yields the core after a run of empty polls.
    YIELD => yield_when_idle: bool = "y";
    /// Whether short sends over `tcp`, `rc`, `ud` and `dc` that follow another wait for the next progress, and share a system call or a packet; `auto` does unless the program tends to compute first.
    COALESCE => coalesce: Auto<bool> = "auto";
    /// The size from which messages go by rendezvous. `intra:8k,inter:64k` sets it apart for `shm` and for networks.
    RNDV_THRESH ucx(RNDV_THRESH) => rendezvous_threshold: ByReach<Auto<Size>> = "auto";
    /// Unless `RNDV_THRESH` is set, the least size of a rendezvous for a send with `UCP_OP_ATTR_FLAG_FAST_CMPL`, as Open MPI's `MPI_Send` is, and within a host for the active messages of a C program that sets an error mode.
    RNDV_SEND_NBR_THRESH ucx(RNDV_SEND_NBR_THRESH) => prompt_threshold: Size = "256k";
    /// How rendezvous moves data: `get_zcopy` reads the sender's memory, `am` sends messages.
    RNDV_SCHEME ucx(RNDV_SCHEME) => rendezvous_scheme: RendezvousScheme = "auto";
    /// How much a worker buffers for receives that are not yet posted before it slows its senders.
    UNEXPECTED_BUDGET => unexpected_budget: Size = "32M";
    /// How long a peer has to answer a connection.
    CONNECT_TIMEOUT => connect_timeout: Time = "60s";
    /// How long joining a job waits for the other ranks.
    JOIN_TIMEOUT => join_timeout: Time = "120s";
    /// How long closing an endpoint, destroying a worker or exiting waits for data to leave.
    CLOSE_TIMEOUT => close_timeout: Time = "10s";
    /// How long a peer on another host may be silent before it counts as dead, or `inf`; `auto` is the longest of 60 s, `UD_TIMEOUT` and eight times `RC_TIMEOUT`.
    KEEPALIVE_TIMEOUT => keepalive_timeout: Auto<Time> = "auto";
    /// The ports on which workers listen for `tcp`, one for each, such as `6300-6399`; 0 is any.
    TCP_PORT_RANGE ucx(TCP_PORT_RANGE) => tcp_ports: Ports = "0";
    /// Whether `tcp` sends large messages from the sender's own pages, with `vmsplice`.
    TCP_ZERO_COPY => tcp_zero_copy: bool = "y";
    /// A secret that clients must share with a listener, and ranks with `MASTER_ADDR`, in order to connect.
    LISTENER_SECRET => listener_secret: Secret = "";
    /// The size of the shared-memory ring in each direction between two endpoints, a power of two from 64K to 4M. `auto` is 256K, and on some processors a few busy rings grow from there. It is 64K once the worker that is called has 64 connections.
    SHM_RING_SIZE => shm_ring_size: Auto<RingSize> = "auto";
    /// Whether to let this user's other processes trace this one where Yama forbids that, as on Ubuntu, since cross-memory attach needs it. UCX does; `auto` does for C programs, `ferrule perftest` and `ferrule info`.
    SHM_PTRACE => shm_ptrace: Auto<bool> = "auto";
    /// A directory through which processes in separate network namespaces find each other's shared memory.
    SHM_DIR => shm_directory: String = "";
    /// How many peers a worker expects, for which the RDMA receive queues get room; `auto` is the size of the job where MPI or `Job::join` tells it, and otherwise 4.
    NUM_EPS ucx(NUM_EPS) => expected_peers: Auto<Count> = "auto";
    /// How many endpoints a worker connects over `rc` before it prefers `ud`, or `inf`.
    RC_MAX_PEERS => rc_max_peers: Count = "256";
    /// How long an RDMA device waits for an acknowledgement over `rc` or `dc`, to the nearest power of two. It tries eight times, so raise this where links flap for longer.
    RC_TIMEOUT ucx(RC_MLX5_TIMEOUT, RC_VERBS_TIMEOUT, RC_TIMEOUT, DC_MLX5_TIMEOUT) => rc_timeout: Time = "1s";
    /// How long a `ud` peer may be silent in UCX. Here it only lengthens an automatic `KEEPALIVE_TIMEOUT`.
    UD_TIMEOUT ucx(UD_MLX5_TIMEOUT, UD_VERBS_TIMEOUT, UD_TIMEOUT) => ud_timeout: Time = "60s";
    /// How many initiators a worker's `dc` peers share, from 1 to 4096.
    DC_INITIATORS => dc_initiators: Within<1, 4096> = "32";
    /// Whether the NIC, not the target's CPU, does atomics: then only 64-bit add and compare-and-swap work, and only over `rc` or `dc`. Set it alike everywhere.
    NIC_ATOMICS => nic_atomics: bool = "n";
    /// The entry of an RDMA port's GID table to use; `auto` prefers a routable RoCE v2 one.
    IB_GID_INDEX ucx(IB_GID_INDEX) => ib_gid_index: Auto<u32> = "auto";
    /// How many queue pairs share the long messages from an `rc` peer, where 0 counts as 1 and over 8 as 8; `auto` is one for each link of a bond, and for each 280 Gb/s.
    IB_NUM_PATHS ucx(IB_NUM_PATHS) => ib_paths: Auto<u32> = "auto";
    /// The longest RDMA packet, from 256 to 4096 bytes, for a fabric whose switches take less than its ports; `auto` is the port's MTU.
    IB_PATH_MTU ucx(RC_MLX5_PATH_MTU, RC_VERBS_PATH_MTU, RC_PATH_MTU, IB_PATH_MTU) => ib_path_mtu: Auto<Mtu> = "auto";
    /// The key of the InfiniBand partition to use, such as `0x7fff`; `auto` is the first of which the port is a full member.
    IB_PKEY ucx(IB_PKEY) => ib_partition: Auto<Partition> = "auto";
    /// The service level of RDMA traffic, from 0 to 15.
    IB_SL ucx(IB_SL) => ib_service_level: Auto<Within<0, 15>> = "auto";
    /// The traffic class of RDMA traffic, from 0 to 255; on RoCE v2, four times the DSCP.
    IB_TRAFFIC_CLASS ucx(IB_TRAFFIC_CLASS) => ib_traffic_class: Auto<Within<0, 255>> = "auto";
    /// Whether the NIC may reorder its accesses to messages' buffers on the PCI bus; `auto` is for NVIDIA's NICs on AMD's processors.
    IB_PCI_RELAXED_ORDERING ucx(IB_PCI_RELAXED_ORDERING) => ib_relaxed_ordering: Auto<Attempt> = "auto";
    /// Whether RDMA transports keep the program's memory registered between transfers, where unmaps are reported.
    RCACHE_ENABLE ucx(RCACHE_ENABLE) => rcache: Attempt = "try";
    /// How much of the program's memory each RDMA transport keeps registered between transfers. A buffer of over half of it, or on `efa` a quarter, is registered each time.
    RCACHE_MAX_SIZE ucx(RCACHE_MAX_SIZE) => rcache_max_size: Size = "8G";
    /// For tests: the percentage of arriving RDMA datagrams to drop.
    UD_LOSS_PERCENT => ud_loss_percent: Within<0, 100> = "0";
    /// The libfabric provider under the `efa` transport, such as `efa`, `opx`, `cxi` or `tcp`.
    EFA_PROVIDER => efa_provider: String = "efa";
    /// Whether the `efa` transport has libfabric's wait object, which hastens waking and slows polling on some providers; `auto` leaves it out for a C program without `UCP_FEATURE_WAKEUP`.
    EFA_WAIT_OBJECT => efa_wait_object: Auto<bool> = "auto";
    /// For tests: `y` holds the provider to the limits of an EFA device without RDMA, `rdma` of one with it.
    EFA_STRICT => efa_strictness: EfaStrictness = "n";
    // The command reads the variable itself, as it must start a program whatever the others hold.
    /// Where `ferrule run` finds the libraries, if not beside the command.
    LIBRARY_DIR => library_directory: String = "";
}

impl Values {
    /// How long a peer on another host may be silent.
    pub fn keepalive(&self) -> Time {
        let asked = (8 * self.rc_timeout.0).max(self.ud_timeout.0);
        let automatic = asked.clamp(Duration::from_secs(60), Time::FOREVER.0);
        self.keepalive_timeout.0.unwrap_or(Time(automatic))
    }

    /// How many bytes a transport may keep registered.
    pub fn max_cached(&self) -> usize {
        if self.rcache.0 { self.rcache_max_size.0 } else { 0 }
    }
}

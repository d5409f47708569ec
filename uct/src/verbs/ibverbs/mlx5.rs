//! The calls of libmlx5 that DC needs, loaded when it is asked for. They have never run on
//! hardware; a test checks the declarations against the system's header.

use super::queue_pair::flags;
use super::{Nic, Owned, Plain, check};
use crate::verbs::device::{Role, Verb, Work};
use parking_lot::Mutex;
use rdma_sys::*;
use std::sync::OnceLock;
use ucs::{Result, bail, dynamic::SharedLibrary, error};

const INIT_ATTR_MASK_DC: u64 = 1 << 1;
const DCTYPE_DCT: u32 = 1;
const DCTYPE_DCI: u32 = 2;

/// `mlx5dv_qp_init_attr`, with its `dc_init_attr` spelled out.
#[repr(C)]
#[derive(Default)]
struct InitAttributes {
    comp_mask: u64,
    create_flags: u32,
    padding: u32,
    dc_type: u32,
    dct_access_key: u64,
    send_ops_flags: u64,
}

/// The start of `mlx5dv_qp_ex`.
#[repr(C)]
struct Extension {
    comp_mask: u64,
    wr_set_dc_addr: Option<unsafe extern "C" fn(*mut Extension, *mut ibv_ah, u32, u64)>,
}

type IsSupported = unsafe extern "C" fn(*mut ibv_device) -> bool;
type Create = unsafe extern "C" fn(
    *mut ibv_context,
    *mut ibv_qp_init_attr_ex,
    *mut InitAttributes,
) -> *mut ibv_qp;
type Extend = unsafe extern "C" fn(*mut ibv_qp_ex) -> *mut Extension;

pub struct Library {
    is_supported: IsSupported,
    create: Create,
    extend: Extend,
}

impl Library {
    fn load() -> Option<Self> {
        // SAFETY: the library may be loaded at any time, and its functions have these types.
        unsafe {
            let library =
                SharedLibrary::load(c"libmlx5.so.1", libc::RTLD_LOCAL, "ibverbs-providers").ok()?;
            Some(Self {
                is_supported: library.function(c"mlx5dv_is_supported").ok()?,
                create: library.function(c"mlx5dv_create_qp").ok()?,
                extend: library.function(c"mlx5dv_qp_ex_from_ibv_qp_ex").ok()?,
            })
        }
    }

    /// # Safety
    /// `device` must be alive.
    pub unsafe fn for_device(device: *mut ibv_device) -> Result<&'static Self> {
        static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
        match LIBRARY.get_or_init(Self::load) {
            None => bail!(Unsupported, "dc needs libmlx5.so.1; install ibverbs-providers"),
            // SAFETY: the caller's promise.
            Some(library) if unsafe { (library.is_supported)(device) } => Ok(library),
            Some(_) => bail!(Unsupported, "dc needs an mlx5 device"),
        }
    }

    pub(super) fn create(
        &self,
        nic: &Nic,
        role: Role,
        common: &ibv_qp_init_attr,
    ) -> Result<Owned<ibv_qp>> {
        use ibv_qp_create_send_ops_flags as Ops;
        use ibv_qp_init_attr_mask as Mask;
        let mut wanted = ibv_qp_init_attr_ex {
            qp_type: ibv_qp_type::IBV_QPT_DRIVER,
            send_cq: common.send_cq,
            recv_cq: common.recv_cq,
            cap: common.cap,
            comp_mask: Mask::IBV_QP_INIT_ATTR_PD.0,
            pd: nic.domain.raw(),
            ..Plain::zeroed()
        };
        let mut dc = InitAttributes {
            comp_mask: INIT_ATTR_MASK_DC,
            dc_type: DCTYPE_DCI,
            ..Default::default()
        };
        if let Role::Target { key } = role {
            (wanted.srq, dc.dc_type, dc.dct_access_key) = (common.srq, DCTYPE_DCT, key);
        } else {
            let mut operations = Ops::IBV_QP_EX_WITH_SEND
                | Ops::IBV_QP_EX_WITH_RDMA_READ
                | Ops::IBV_QP_EX_WITH_RDMA_WRITE;
            if nic.port.atomics {
                operations |= Ops::IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
                    | Ops::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
            }
            wanted.comp_mask |= Mask::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS.0;
            wanted.send_ops_flags = operations.0.into();
        }
        // SAFETY: the attributes are read only during the call, and the queues outlive the pair.
        unsafe {
            let pair = (self.create)(nic.context.raw(), &mut wanted, &mut dc);
            Owned::new(pair, ibv_destroy_qp, "create a DC queue pair")
        }
    }

    pub(super) fn initiator(&self, pair: &Owned<ibv_qp>) -> Result<Initiator> {
        // SAFETY: the queue pair is alive, and was made by `create`.
        let views = unsafe {
            let verbs = ibv_qp_to_qp_ex(pair.raw());
            (!verbs.is_null()).then(|| Views { verbs, mlx5: (self.extend)(verbs) })
        };
        let views = views.ok_or_else(|| error!(Unsupported, "libmlx5 is too old for dc"))?;
        Ok(Initiator(Mutex::new(views)))
    }
}

/// The two faces of one queue pair.
struct Views {
    verbs: *mut ibv_qp_ex,
    mlx5: *mut Extension,
}

// SAFETY: a queue pair belongs to no thread.
unsafe impl Send for Views {}

/// Locked, because a request is built in the queue pair's own fields.
pub struct Initiator(Mutex<Views>);

impl Initiator {
    /// # Safety
    /// As for `QueuePair::post`, and the queue pair must be alive.
    pub unsafe fn post(&self, work: &[Work]) -> Result<()> {
        let views = self.0.lock();
        let Views { verbs, mlx5 } = *views;
        // SAFETY: the caller's promise, and the order of calls in ibv_wr_post(3).
        unsafe {
            let Some(set_address) = (*mlx5).wr_set_dc_addr else {
                bail!(Unsupported, "libmlx5 is too old for dc");
            };
            ibv_wr_start(verbs);
            for work @ Work { local, to, .. } in work {
                ((*verbs).wr_id, (*verbs).wr_flags) =
                    (work.id, flags(&Work { inline: false, ..*work }));
                match work.verb {
                    Verb::Send => ibv_wr_send(verbs),
                    Verb::Write(to) => ibv_wr_rdma_write(verbs, to.key, to.address),
                    Verb::Read(from) | Verb::FencedRead(from) => {
                        ibv_wr_rdma_read(verbs, from.key, from.address)
                    }
                    Verb::Add(at, addend) => {
                        ibv_wr_atomic_fetch_add(verbs, at.key, at.address, addend)
                    }
                    Verb::CompareSwap { at, expected, new } => {
                        ibv_wr_atomic_cmp_swp(verbs, at.key, at.address, expected, new);
                    }
                }
                set_address(mlx5, to.route as *mut _, to.queue, to.key);
                match work.inline {
                    true => {
                        ibv_wr_set_inline_data(verbs, local.address as *mut _, local.len as usize)
                    }
                    false => ibv_wr_set_sge(verbs, local.key, local.address, local.len),
                }
            }
            check(ibv_wr_complete(verbs), "post to a DC initiator")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    #[test]
    fn the_declarations_match_the_systems_header_and_library() {
        let init = |field| format!("offsetof(struct mlx5dv_qp_init_attr, {field})");
        let has_type = |value, kind| format!("_Generic({value}, {kind}: 1, default: 0)");
        let facts = [
            ("sizeof(struct mlx5dv_qp_init_attr)".into(), size_of::<InitAttributes>()),
            (init("comp_mask"), offset_of!(InitAttributes, comp_mask)),
            (init("create_flags"), offset_of!(InitAttributes, create_flags)),
            (init("dc_init_attr.dc_type"), offset_of!(InitAttributes, dc_type)),
            (init("dc_init_attr.dct_access_key"), offset_of!(InitAttributes, dct_access_key)),
            (init("send_ops_flags"), offset_of!(InitAttributes, send_ops_flags)),
            (
                "offsetof(struct mlx5dv_qp_ex, wr_set_dc_addr)".into(),
                offset_of!(Extension, wr_set_dc_addr),
            ),
            ("MLX5DV_QP_INIT_ATTR_MASK_DC".into(), INIT_ATTR_MASK_DC as usize),
            ("MLX5DV_DCTYPE_DCT".into(), DCTYPE_DCT as usize),
            ("MLX5DV_DCTYPE_DCI".into(), DCTYPE_DCI as usize),
            (
                has_type(
                    "((struct mlx5dv_qp_ex *)0)->wr_set_dc_addr",
                    "void (*)(struct mlx5dv_qp_ex *, struct ibv_ah *, uint32_t, uint64_t)",
                ),
                1,
            ),
        ];
        let mut arguments = Command::new("cc");
        let mut compiler =
            arguments.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn().unwrap();
        let mut source = compiler.stdin.take().unwrap();
        writeln!(source, "#include <stddef.h>\n#include <infiniband/mlx5dv.h>").unwrap();
        for (expression, value) in facts {
            writeln!(source, "_Static_assert({expression} == {value}, \"\");").unwrap();
        }
        drop(source);
        assert!(compiler.wait().unwrap().success());
        assert!(Library::load().is_some(), "libmlx5.so.1 is missing, or lacks a function");
    }
}

//! Loading libfabric, and asking it what it offers.

use super::{check, sys};
use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use ucs::dynamic::{SharedLibrary, text};
use ucs::{Result, bail, error};

/// From this version of the API on, EFA uses the device's RDMA wherever there is any.
const NEWEST_API: u32 = 1 << 16 | 18;
const OLDEST_API: u32 = 1 << 16 | 9;

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const sys::fi_info,
    *mut *mut sys::fi_info,
) -> c_int;
type OpenFabric =
    unsafe extern "C" fn(*mut sys::fi_fabric_attr, *mut *mut sys::fid_fabric, *mut c_void) -> c_int;

/// The loaded library. It allocates every `fi_info`, and those only ever grow at the end, so it
/// need not be the version whose headers were compiled.
pub struct Library {
    api: u32,
    /// Whether EFA can remove the older of two addresses that have one queue-pair number.
    pub removes_any_address: bool,
    getinfo: GetInfo,
    dupinfo: unsafe extern "C" fn(*const sys::fi_info) -> *mut sys::fi_info,
    freeinfo: unsafe extern "C" fn(*mut sys::fi_info),
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    pub fabric: OpenFabric,
}

impl Library {
    /// Loads it on first use, for good.
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
        LIBRARY.get_or_init(|| keeping_signal_handlers(Self::load)).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self> {
        // SAFETY: each symbol is given the type that libfabric's headers declare.
        unsafe {
            let library = SharedLibrary::load(c"libfabric.so.1", libc::RTLD_LOCAL, "libfabric")?;
            let version = library.function::<unsafe extern "C" fn() -> u32>(c"fi_version")?();
            if version < OLDEST_API {
                bail!(NoDevice, "libfabric 1.{} is too old; install 1.9 or later", version as u16);
            }
            Ok(Self {
                api: version.min(NEWEST_API),
                removes_any_address: version >= 2 << 16 | 6,
                getinfo: library.function(c"fi_getinfo")?,
                dupinfo: library.function(c"fi_dupinfo")?,
                freeinfo: library.function(c"fi_freeinfo")?,
                strerror: library.function(c"fi_strerror")?,
                fabric: library.function(c"fi_fabric")?,
            })
        }
    }

    pub fn describe(&self, code: i32) -> String {
        // SAFETY: it returns a C string for any number.
        unsafe { text((self.strerror)(code)) }
    }

    /// The reliable-datagram endpoints of `provider` that have the capabilities `caps`.
    pub fn find(&'static self, provider: &str, caps: u32) -> Result<Vec<Info>> {
        let provider = CString::new(provider).unwrap_or_default();
        // SAFETY: duplicating null gives a zeroed `fi_info` with all its attributes, which owns
        // the name that it is given. The list is read only until it is freed.
        unsafe {
            let hints = self.duplicate(ptr::null())?;
            let wanted = hints.raw();
            (*wanted).caps = caps.into();
            // No write carries data for the target's queue, so `FI_RX_CQ_DATA` costs nothing.
            // Without it, some devices offer no RDMA on efa-direct.
            (*wanted).mode = sys::FI_CONTEXT | sys::FI_CONTEXT2 | sys::FI_RX_CQ_DATA;
            (*(*wanted).ep_attr).type_ = sys::FI_EP_RDM;
            (*(*wanted).fabric_attr).prov_name = libc::strdup(provider.as_ptr());
            let domain = (*wanted).domain_attr;
            (*domain).threading = sys::FI_THREAD_SAFE;
            (*domain).resource_mgmt = sys::FI_RM_ENABLED;
            (*domain).mr_mode = (sys::FI_MR_LOCAL
                | sys::FI_MR_VIRT_ADDR
                | sys::FI_MR_ALLOCATED
                | sys::FI_MR_PROV_KEY
                | sys::FI_MR_ENDPOINT) as c_int;

            let mut first = ptr::null_mut();
            let returned = keeping_signal_handlers(|| {
                (self.getinfo)(self.api, ptr::null(), ptr::null(), 0, wanted, &mut first)
            });
            if returned != -libc::ENODATA {
                check("list libfabric's devices", returned as isize)?;
            }
            let list = NonNull::new(first).map(|first| Info(first, self));
            let entries = std::iter::successors(list.as_ref().map(|list| list.0), |entry| {
                NonNull::new((*entry.as_ptr()).next)
            });
            entries.map(|entry| self.duplicate(entry.as_ptr())).collect()
        }
    }

    /// # Safety
    /// `info` must be null, or come from this library.
    unsafe fn duplicate(&'static self, info: *const sys::fi_info) -> Result<Info> {
        // SAFETY: the caller's promise.
        let copy = NonNull::new(unsafe { (self.dupinfo)(info) });
        Ok(Info(copy.ok_or_else(|| error!(OutOfMemory, "cannot allocate an fi_info"))?, self))
    }
}

/// Some of the libraries that libfabric links take over the fatal signals as they start.
fn keeping_signal_handlers<T>(start: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM};
    // Otherwise one thread could take what another's call has installed for the program's own.
    static ALONE: ucs::fork::PerProcess<()> = ucs::fork::PerProcess::new();
    let _alone = ALONE.lock();
    // SAFETY: `sigaction` is plain data, and each is put back as it was read.
    unsafe {
        let before = [SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM].map(|signal| {
            let mut action = std::mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            (signal, action)
        });
        let started = start();
        for (signal, action) in &before {
            libc::sigaction(*signal, action, ptr::null_mut());
        }
        started
    }
}

/// An owned `fi_info`.
pub struct Info(NonNull<sys::fi_info>, &'static Library);

// SAFETY: it is plain data that is not changed once it has been found.
unsafe impl Send for Info {}
// SAFETY: as above.
unsafe impl Sync for Info {}

impl Info {
    pub fn raw(&self) -> *mut sys::fi_info {
        self.0.as_ptr()
    }

    /// The fields that the transport looks at.
    pub fn attributes(&self) -> Attributes {
        // SAFETY: a found `fi_info` has all its attributes.
        unsafe {
            let info = self.raw();
            let (fabric, domain) = ((*info).fabric_attr, (*info).domain_attr);
            Attributes {
                provider: text((*fabric).prov_name),
                fabric: text((*fabric).name),
                domain: text((*domain).name),
                rma: (*info).caps & u64::from(sys::FI_RMA) != 0,
                address_format: (*info).addr_format,
                protocol: (*(*info).ep_attr).protocol,
                mr_mode: (*domain).mr_mode as u32,
                key_size: (*domain).mr_key_size,
                max_size: (*(*info).ep_attr).max_msg_size,
                inject_size: (*(*info).tx_attr).inject_size,
                sends: (*(*info).tx_attr).size,
                receives: (*(*info).rx_attr).size,
            }
        }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the library allocated it, and nothing else owns it.
        unsafe { (self.1.freeinfo)(self.raw()) };
    }
}

/// What an `fi_info` says.
#[derive(Clone, Debug)]
pub struct Attributes {
    pub provider: String,
    pub fabric: String,
    pub domain: String,
    pub rma: bool,
    pub address_format: u32,
    pub protocol: u32,
    pub mr_mode: u32,
    pub key_size: usize,
    pub max_size: usize,
    pub inject_size: usize,
    pub sends: usize,
    pub receives: usize,
}

impl Attributes {
    pub fn demands(&self, mr_mode: u32) -> bool {
        self.mr_mode & mr_mode != 0
    }

    pub fn is_efa(&self) -> bool {
        self.provider == "efa"
    }

    pub fn is_tcp(&self) -> bool {
        matches!(self.provider.split(';').next(), Some("tcp" | "net"))
    }

    pub fn is_direct(&self) -> bool {
        self.fabric == "efa-direct"
    }

    /// The device, without the endpoint type that EFA and verbs append.
    pub fn device(&self) -> &str {
        self.domain.trim_end_matches("-rdm").trim_end_matches("-dgram")
    }
}

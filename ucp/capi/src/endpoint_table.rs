//! The handles of a worker's endpoints. A job may have very many, so each has little.

use crate::abi::ucs_status_t;
use crate::handle::{Handle, ucp_ep_h, ucp_worker_h};
use crate::text;
use foldhash::{HashMap, fast::RandomState};
use hashbrown::HashTable;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use ucp::raw::Id;

/// How many handles outlive their closes on a shared worker, where a handler may still hold one. A
/// late use then gets an error rather than freed memory.
const MAX_RETIRED: usize = 4096;

type OnFailure = unsafe extern "C" fn(*mut c_void, ucp_ep_h, ucs_status_t);

pub struct Endpoint {
    pub worker: ucp_worker_h,
    pub id: Id,
    pub user_data: AtomicPtr<c_void>,
}

/// What few endpoints have.
#[derive(Default)]
pub struct Extras {
    /// The caller knows it only as the sender of active messages.
    is_lent: bool,
    has_failed: bool,
    pub on_failure: Option<OnFailure>,
    pub name: Option<Box<text::Name>>,
}

struct Owned(ucp_ep_h);

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this is the endpoint's one owner.
        drop(unsafe { self.0.take() });
    }
}

#[derive(Default)]
pub struct Table {
    /// By their ids.
    live: HashTable<Owned>,
    hasher: RandomState,
    extras: HashMap<Id, Extras>,
    retired: VecDeque<Owned>,
    /// Lent handles whose peers have ended. The caller is not told, and may use them at any time.
    orphans: Vec<Owned>,
}

impl Table {
    #[inline]
    pub fn find(&self, id: Id) -> Option<ucp_ep_h> {
        self.live.find(self.hasher.hash_one(id), |it| it.0.id == id).map(|it| it.0)
    }

    /// The handle of an endpoint that is now the caller's to close.
    pub fn hand_out(&mut self, worker: ucp_worker_h, id: Id) -> ucp_ep_h {
        self.extras.entry(id).and_modify(|extras| extras.is_lent = false);
        self.find(id).unwrap_or_else(|| self.insert(worker, id))
    }

    /// The handle of an endpoint that lasts until its peer ends, unless it is handed out.
    pub fn lend(&mut self, worker: ucp_worker_h, id: Id) -> ucp_ep_h {
        self.find(id).unwrap_or_else(|| {
            self.extras.entry(id).or_default().is_lent = true;
            self.insert(worker, id)
        })
    }

    /// `None` for a retired endpoint, or an orphan.
    pub fn extras_for(&mut self, id: Id) -> Option<&mut Extras> {
        self.find(id).map(|_| self.extras.entry(id).or_default())
    }

    /// Whether its failure has been delivered.
    pub fn has_failed(&self, id: Id) -> bool {
        self.extras.get(&id).is_some_and(|extras| extras.has_failed)
    }

    /// Whether its error handler may be running, or yet run.
    pub fn has_handler(&self, id: Id) -> bool {
        self.extras.get(&id).is_some_and(|extras| extras.has_failed || extras.on_failure.is_some())
    }

    pub fn name(&self, id: Id) -> Option<text::Name> {
        self.extras.get(&id)?.name.as_deref().copied()
    }

    fn insert(&mut self, worker: ucp_worker_h, id: Id) -> ucp_ep_h {
        let owned = Owned(Handle::new(Endpoint { worker, id, user_data: AtomicPtr::default() }));
        let hash = |it: &Owned| self.hasher.hash_one(it.0.id);
        self.live.insert_unique(hash(&owned), owned, hash).get().0
    }

    fn take(&mut self, id: Id) -> Option<Owned> {
        self.extras.remove(&id);
        let entry = self.live.find_entry(self.hasher.hash_one(id), |it| it.0.id == id);
        Some(entry.ok()?.remove().0)
    }

    pub fn free(&mut self, id: Id) {
        self.take(id);
    }

    pub fn retire(&mut self, id: Id) {
        let owned = self.take(id);
        self.retired.extend(owned);
        if self.retired.len() > MAX_RETIRED {
            self.retired.pop_front();
        }
    }

    /// Notes that an endpoint has failed, and returns whom to tell, with what argument.
    pub fn fail(&mut self, id: Id) -> Option<(ucp_ep_h, OnFailure, *mut c_void)> {
        let (handle, extras) = (self.find(id)?, self.extras.get_mut(&id)?);
        let handler = extras.on_failure.take();
        extras.has_failed = true;
        if extras.is_lent {
            let orphan = self.take(id);
            self.orphans.extend(orphan);
        }
        Some((handle, handler?, handle.user_data.load(Relaxed)))
    }
}

//! Completion queues, shared receive queues and asynchronous events.

use super::queue_pair::{Pair, segment};
use super::{Nic, Owned, blame_memlock, check};
use crate::verbs::device::{Alert, BATCH, Completion, Notify, Receive, Role, Station, Status};
use crate::verbs::handles::PairHandle;
use parking_lot::Mutex;
use rdma_sys::*;
use rustix::fs::{OFlags, fcntl_setfl};
use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use ucs::poller::{Interest, Poller, Signal};
use ucs::{OsContext, Result, error, log, seldom};

/// What a station has yet to hear of.
pub struct Mailbox {
    alerts: Mutex<Vec<Alert>>,
    signal: Signal,
    /// The addresses of its completion queue and shared receive queue.
    queues: [usize; 2],
    has_failed_poll: AtomicBool,
}

impl Mailbox {
    fn new(signal: Signal, queues: [usize; 2]) -> Self {
        Self { alerts: Mutex::default(), signal, queues, has_failed_poll: AtomicBool::new(false) }
    }

    fn post(&self, alert: Alert) {
        self.alerts.lock().push(alert);
        self.signal.raise();
    }

    /// How many completions a poll has fetched, by its `result`.
    #[inline(always)]
    fn fetched(&self, result: c_int) -> usize {
        usize::try_from(result).unwrap_or_else(|_| self.note_failed_poll(result))
    }

    /// Such a poll may have dropped completions, and the device raises no event for that.
    #[cold]
    fn note_failed_poll(&self, result: c_int) -> usize {
        if !self.has_failed_poll.swap(true, Relaxed) {
            let why =
                error!(Disconnected, "the RDMA device's library cannot poll it (code {result})");
            self.post(Alert::StationFailed(why));
        }
        0
    }
}

pub struct Queues {
    pub(super) shared: Option<Owned<ibv_srq>>,
    pub(super) completions: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    mailbox: Arc<Mailbox>,
    /// The mailbox, and the device's descriptor, which one epoll set could not hold twice.
    alerts: Poller,
    pub(super) nic: Arc<Nic>,
}

impl Queues {
    pub(super) fn new(nic: &Arc<Nic>, depth: usize, shared_receives: usize) -> Result<Self> {
        let (context, max_wr) = (nic.context.raw(), shared_receives as u32);
        let attr = ibv_srq_attr { max_wr, max_sge: 1, srq_limit: 0 };
        let mut wanted = ibv_srq_init_attr { srq_context: null_mut(), attr };
        // Made first: a struct that fails half built drops its fields in the wrong order.
        let (signal, alerts) = (Signal::new()?, Poller::new()?);
        // SAFETY: the device is open, and outlives these by the order of fields.
        let (channel, completions, shared) = unsafe {
            let channel = ibv_create_comp_channel(context);
            let channel =
                Owned::new(channel, ibv_destroy_comp_channel, "create a completion channel")?;
            let queue = ibv_create_cq(context, depth as c_int, null_mut(), channel.raw(), 0);
            let queue = Owned::new(queue, ibv_destroy_cq, "create a completion queue")?;
            let shared = (max_wr > 0).then(|| {
                let shared = ibv_create_srq(nic.domain.raw(), &mut wanted);
                Owned::new(shared, ibv_destroy_srq, "create a shared receive queue")
            });
            (channel, queue, shared.transpose()?)
        };
        let queues =
            [completions.raw() as usize, shared.as_ref().map_or(0, |it| it.raw() as usize)];
        let mailbox = Arc::new(Mailbox::new(signal, queues));
        let this = Self { shared, completions, channel, mailbox, alerts, nic: nic.clone() };
        // SAFETY: the device is open.
        let errors =
            unsafe { BorrowedFd::borrow_raw(nic.context.read(|context| context.async_fd)) };
        for source in [errors, this.events()] {
            fcntl_setfl(source, OFlags::NONBLOCK).context("make a descriptor non-blocking")?;
        }
        this.alerts.add(errors, 0, Interest::IN)?;
        this.alerts.add(&this.mailbox.signal, 1, Interest::IN)?;
        let mut mailboxes = nic.mailboxes.lock();
        mailboxes.retain(|mailbox| mailbox.strong_count() > 0);
        mailboxes.push(Arc::downgrade(&this.mailbox));
        drop(mailboxes);
        Ok(this)
    }
}

impl Nic {
    /// Reads the device's events, and puts those that matter in the mailboxes.
    fn sort_events(&self) {
        use ibv_event_type::*;
        // Room for the event, which is not a valid Rust value if its type is new to the bindings.
        let mut event = MaybeUninit::<ibv_async_event>::uninit();
        let event = event.as_mut_ptr();
        // SAFETY: the library fills the event in, and its object lives until it is acknowledged.
        while unsafe { ibv_get_async_event(self.context.raw(), event) } == 0 {
            // SAFETY: as above.
            let kind = unsafe { (&raw const (*event).event_type).cast::<u32>().read() };
            let among =
                |kinds: &[ibv_event_type]| kinds.iter().copied().find(|&it| it as u32 == kind);
            let of_a_pair =
                among(&[IBV_EVENT_QP_FATAL, IBV_EVENT_QP_REQ_ERR, IBV_EVENT_QP_ACCESS_ERR]);
            let of_a_station = among(&[IBV_EVENT_CQ_ERR, IBV_EVENT_SRQ_ERR]);
            if let Some(failure) = of_a_pair.or(of_a_station).or(among(&[IBV_EVENT_DEVICE_FATAL])) {
                // SAFETY: as above; the type says which object it is.
                let (text, queue, station) = unsafe {
                    let text = CStr::from_ptr(ibv_event_type_str(failure)).to_string_lossy();
                    let queue = of_a_pair.map(|_| (*(*event).element.qp).qp_num);
                    (text, queue, of_a_station.map(|_| (*event).element.cq as usize))
                };
                let error = error!(Disconnected, "{} reports a {text}", self.port.name);
                let alert = match queue {
                    Some(queue) => Alert::PairFailed(queue, error),
                    None => Alert::StationFailed(error),
                };
                self.deliver(&alert, station);
            } else if among(&[IBV_EVENT_QP_LAST_WQE_REACHED]).is_some() {
                // SAFETY: as above.
                let (pair, shared) =
                    unsafe { ((*(*event).element.qp).qp_num, (*(*event).element.qp).srq) };
                self.deliver(&Alert::PairFlushed(pair), Some(shared as usize));
            } else if among(&[IBV_EVENT_PORT_ERR]).is_some() {
                // It may come back before any connection runs out of retries.
                log!(Warn, "a port of the device of {} has gone down", self.port.name);
            }
            // SAFETY: acknowledged once.
            unsafe { ibv_ack_async_event(event) };
        }
    }

    fn deliver(&self, alert: &Alert, only_to: Option<usize>) {
        for mailbox in self.mailboxes.lock().iter().filter_map(|mailbox| mailbox.upgrade()) {
            if only_to.is_none_or(|queue| mailbox.queues.contains(&queue)) {
                mailbox.post(alert.clone());
            }
        }
    }
}

/// Links `receives` into a list for `post`.
#[inline]
pub(super) fn post_receives(
    receives: &[Receive],
    post: impl FnOnce(*mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
) -> Result<()> {
    let mut list = [const { MaybeUninit::<(ibv_recv_wr, ibv_sge)>::uninit() }; BATCH];
    let mut next = null_mut();
    for (place, Receive { id, into }) in list[..receives.len()].iter_mut().zip(receives).rev() {
        let request = ibv_recv_wr { wr_id: *id, next, sg_list: null_mut(), num_sge: 1 };
        let (request, segment) = place.write((request, segment(*into)));
        request.sg_list = segment;
        next = request;
    }
    check(post(next, &mut null_mut()), "post receives")
}

/// # Safety
/// The library must have filled `entry` in: always its id and status, and the length of a receive.
#[inline(always)]
unsafe fn completion(entry: &MaybeUninit<ibv_wc>) -> Completion {
    use ibv_wc_status::*;
    let entry = entry.as_ptr();
    // SAFETY: the caller's promise.
    unsafe {
        let id = (*entry).wr_id;
        if (*entry).status == IBV_WC_SUCCESS {
            let is_receive = (*entry).opcode & ibv_wc_opcode::IBV_WC_RECV != 0;
            let len = if is_receive { (*entry).byte_len } else { 0 };
            return Completion { id, status: Status::Done, len };
        }
        seldom();
        let status = match (*entry).status {
            IBV_WC_WR_FLUSH_ERR => Status::Flushed,
            IBV_WC_RETRY_EXC_ERR | IBV_WC_RNR_RETRY_EXC_ERR => Status::Unanswered,
            IBV_WC_REM_ACCESS_ERR => Status::Denied,
            other => Status::Other(other),
        };
        Completion { id, status, len: 0 }
    }
}

impl Station for Queues {
    fn queue_pair(
        self: Arc<Self>,
        role: Role,
        sends: usize,
        receives: usize,
    ) -> Result<PairHandle> {
        Ok(PairHandle(Arc::new(blame_memlock(Pair::new(self, role, sends, receives), 0)?)))
    }

    unsafe fn post_receives(&self, receives: &[Receive]) -> Result<()> {
        let shared =
            self.shared.as_ref().ok_or_else(|| error!(Unsupported, "no shared receive queue"))?;
        // SAFETY: the list is read only during the call, and the caller vouches for the segments.
        post_receives(receives, |first, bad| unsafe { ibv_post_srq_recv(shared.raw(), first, bad) })
    }

    #[inline(never)]
    fn poll(&self, completions: &mut [Completion; BATCH]) -> usize {
        let mut batch = [const { MaybeUninit::<ibv_wc>::uninit() }; BATCH];
        // SAFETY: there is room for `BATCH`.
        let count =
            unsafe { ibv_poll_cq(self.completions.raw(), BATCH as i32, batch.as_mut_ptr().cast()) };
        let count = self.mailbox.fetched(count);
        for (place, entry) in completions.iter_mut().zip(&batch).take(count) {
            // SAFETY: the library has filled it in.
            *place = unsafe { completion(entry) };
        }
        count
    }

    #[inline(always)]
    fn poll_one(&self) -> Option<Completion> {
        let mut entry = MaybeUninit::<ibv_wc>::uninit();
        // SAFETY: as above.
        unsafe {
            (self.mailbox.fetched(ibv_poll_cq(self.completions.raw(), 1, entry.as_mut_ptr())) > 0)
                .then(|| completion(&entry))
        }
    }

    fn notify(&self, of: Notify) {
        // SAFETY: the queue is alive. A broken one is reported as a fault.
        unsafe { ibv_req_notify_cq(self.completions.raw(), (of == Notify::Solicited).into()) };
    }

    fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel lives as long as `self`.
        unsafe { BorrowedFd::borrow_raw(self.channel.read(|channel| channel.fd)) }
    }

    fn take_events(&self) -> bool {
        let (mut queue, mut context, mut any) = (null_mut(), null_mut(), false);
        // SAFETY: the channel is alive, and each event is acknowledged once.
        unsafe {
            while ibv_get_cq_event(self.channel.raw(), &mut queue, &mut context) == 0 {
                ibv_ack_cq_events(queue, 1);
                any = true;
            }
        }
        any
    }

    fn alerts(&self) -> BorrowedFd<'_> {
        self.alerts.as_fd()
    }

    fn take_alerts(&self) -> Vec<Alert> {
        if self.alerts.ready::<1>().next().is_none() {
            return Vec::new();
        }
        self.nic.sort_events();
        self.mailbox.signal.take();
        std::mem::take(&mut self.mailbox.alerts.lock())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_poll_that_fails_fails_its_station_once() {
        let mailbox = Mailbox::new(Signal::new().unwrap(), [0; 2]);
        assert_eq!([0, 3].map(|result| mailbox.fetched(result)), [0, 3]);
        assert!(mailbox.alerts.lock().is_empty());
        assert_eq!([-2, -2].map(|result| mailbox.fetched(result)), [0, 0]);
        assert!(matches!(mailbox.alerts.lock()[..], [Alert::StationFailed(_)]));
    }
}

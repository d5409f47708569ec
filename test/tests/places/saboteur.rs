//! Fails one system call of this process, chosen by its number and its turn.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use std::sync::atomic::{AtomicIsize, Ordering::SeqCst};
use std::sync::mpsc;

/// Calls to make fail, and with what.
#[derive(Clone, Copy)]
pub struct Fault {
    pub name: &'static str,
    pub call: libc::c_long,
    /// Whether a call with these arguments can fail so.
    pub applies: fn(&[u64; 6]) -> bool,
    pub error: libc::c_int,
}

/// How many calls are yet to be spared. It is negative if none is to fail.
static SPARED: AtomicIsize = AtomicIsize::new(-1);

/// Lets `fault` befall this thread and those that it starts.
pub fn hire(fault: Fault) {
    let (give, take) = mpsc::channel();
    // Started before the filter, this thread is free of it.
    std::thread::spawn(move || {
        let listener = take.recv().unwrap();
        loop {
            answer(listener, |arguments| {
                let is_struck = (fault.applies)(arguments) && SPARED.fetch_sub(1, SeqCst) == 0;
                is_struck.then_some(fault.error)
            });
        }
    });
    give.send(intercept(fault.call)).unwrap();
}

/// Spares so many calls, and fails the next.
pub fn aim(turn: usize) {
    SPARED.store(turn as isize, SeqCst);
}

/// Fails no more calls, and says whether it has failed one.
pub fn stand_down() -> bool {
    SPARED.swap(-1, SeqCst) < 0
}

fn intercept(call: libc::c_long) -> libc::c_int {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, call as u32, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel only reads the program.
    let listener = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) };
    assert!(listener >= 0, "no seccomp listener: {}", std::io::Error::last_os_error());
    listener as libc::c_int
}

/// Waits for a call, and lets it go on unless `judge` names an error. It must not allocate, since
/// the caller may hold the allocator's lock.
fn answer(listener: libc::c_int, judge: impl FnOnce(&[u64; 6]) -> Option<libc::c_int>) {
    // SAFETY: both records are plain data, and each request carries the size of its own.
    unsafe {
        let mut call: libc::seccomp_notif = std::mem::zeroed();
        if libc::ioctl(listener, libc::_IOWR::<libc::seccomp_notif>(b'!'.into(), 0), &mut call) == 0
        {
            let (error, flags) = match judge(&call.data.args) {
                Some(error) => (-error, 0),
                None => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            };
            let verdict = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
            libc::ioctl(
                listener,
                libc::_IOWR::<libc::seccomp_notif_resp>(b'!'.into(), 1),
                &verdict,
            );
        }
    }
}

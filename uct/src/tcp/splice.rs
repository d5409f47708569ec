//! Writing a payload's own pages to a socket, by way of a pipe.
//!
//! That spares the sender its copy. `MSG_ZEROCOPY` would too, but on loopback it copies
//! after all, more slowly, and its pages count against `ulimit -l`.

use super::socket;
use rustix::io::Errno;
use rustix::pipe::{self, PipeFlags, SpliceFlags};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{mem, ptr};
use ucs::{Span, fork::Fd, log};

/// What the two ends' libraries add to a round trip.
const TURNAROUND: Duration = Duration::from_micros(10);
/// On a link of 10 Gb/s, where the copy is free, a round trip then adds under a tenth.
const BYTES_A_MICROSECOND: u128 = 12 << 10;

static IS_REFUSED: AtomicBool = AtomicBool::new(false);

/// Whether a message is long enough for one more round trip not to matter.
pub fn pays(len: usize, round_trip: Duration) -> bool {
    len as u128 >= (round_trip + TURNAROUND).as_micros() * BYTES_A_MICROSECOND
        && !IS_REFUSED.load(Relaxed)
}

/// Like [`socket::write`], but the kernel keeps the pages of `payload` instead of a copy, if it can.
pub fn write(socket: &Fd, prefix: Span<'_>, payload: Span<'_>) -> Result<usize, Errno> {
    let filled = Pipe::new().and_then(|pipe| Some((pipe.fill(payload)?, pipe)));
    let Some((mut piped, pipe)) = filled else { return socket::write(socket, prefix, payload) };
    let written = socket::write_prefix(socket, prefix)?;
    if written < prefix.len() {
        return Ok(written);
    }
    let mut spliced = 0;
    let outcome = without_sigpipe(|| {
        while spliced < piped
            && let count @ 1.. = pipe.drain(socket, piped - spliced, piped < payload.len())?
        {
            spliced += count;
            if spliced == piped && piped < payload.len() {
                piped += pipe.fill(payload.skip(piped)).unwrap_or(0);
            }
        }
        Ok(())
    });
    // The rest is copied, and that write tells whether it is the socket that has failed.
    outcome.unwrap_or_else(note_refusal);
    Ok(written + spliced)
}

fn note_refusal(why: Errno) {
    if matches!(why, Errno::PERM | Errno::ACCESS | Errno::NOSYS | Errno::OPNOTSUPP | Errno::INVAL)
        && !IS_REFUSED.swap(true, Relaxed)
    {
        log!(Info, "large messages over TCP will be copied, since splicing is refused: {why}");
    }
}

/// It lasts for one write, so no connection holds its descriptors, and what is left in it is void.
struct Pipe {
    outlet: Fd,
    inlet: Fd,
}

impl Pipe {
    fn new() -> Option<Self> {
        let open = || pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).map(Into::into);
        let [outlet, inlet] = Fd::try_open_all(open).ok()?;
        Some(Self { outlet, inlet })
    }

    /// Puts the first pages of `bytes` in, and returns how many bytes those hold.
    fn fill(&self, bytes: Span<'_>) -> Option<usize> {
        let (inlet, flags) = (self.inlet.as_fd().as_raw_fd(), libc::SPLICE_F_NONBLOCK);
        // SAFETY: the span is readable, and the kernel holds on to the pages that it keeps.
        let returned = unsafe {
            libc::syscall(libc::SYS_vmsplice, inlet, &socket::vector(bytes), 1usize, flags)
        };
        socket::outcome(returned).inspect_err(|&why| note_refusal(why)).ok()?
    }

    fn drain(&self, socket: &Fd, len: usize, has_more: bool) -> Result<usize, Errno> {
        let more = if has_more { SpliceFlags::MORE } else { SpliceFlags::empty() };
        pipe::splice(&self.outlet, None, socket, None, len, SpliceFlags::NONBLOCK | more)
    }
}

/// `splice` has no flag against SIGPIPE, so the signal is blocked, and taken if it was raised.
/// `write` must go on after a short count, which may hide the error that came with the signal.
fn without_sigpipe<T>(write: impl FnOnce() -> Result<T, Errno>) -> Result<T, Errno> {
    // SAFETY: the sets are plain data, and the thread's mask ends as it began.
    unsafe {
        let [mut sigpipe, mut before, mut pending] = [mem::zeroed::<libc::sigset_t>(); 3];
        libc::sigaddset(&mut sigpipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &sigpipe, &mut before);
        libc::sigpending(&mut pending);
        let result = write();
        // One that was pending already is the program's own.
        if matches!(result, Err(Errno::PIPE)) && libc::sigismember(&pending, libc::SIGPIPE) == 0 {
            let (no_wait, set_size) = (mem::zeroed::<libc::timespec>(), 8usize);
            libc::syscall(libc::SYS_rt_sigtimedwait, &sigpipe, 0usize, &no_wait, set_size);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Read;
    use std::net::{Shutdown, TcpListener, TcpStream};
    use std::os::fd::OwnedFd;

    fn connection() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        near.set_nonblocking(true).unwrap();
        (near, listener.accept().unwrap().0)
    }

    #[test]
    fn a_full_socket_has_taken_exactly_what_is_counted() {
        let (near, mut far) = connection();
        rustix::net::sockopt::set_socket_send_buffer_size(&near, 64 << 10).unwrap();
        let bytes: Vec<u8> = (0..8 << 20).map(|at| (at % 251) as u8).collect();
        let near = Fd::from(OwnedFd::from(near));
        let taken = write(&near, bytes[..16].into(), bytes[16..].into()).unwrap();
        assert!((17..bytes.len()).contains(&taken), "{taken}");
        drop(near);
        let mut received = Vec::new();
        far.read_to_end(&mut received).unwrap();
        assert!(received == bytes[..taken]);
    }

    #[test]
    fn a_broken_socket_leaves_no_signal_and_takes_none_of_the_programs() {
        let (near, _far) = connection();
        near.shutdown(Shutdown::Write).unwrap();
        let (near, pipe) = (Fd::from(OwnedFd::from(near)), Pipe::new().unwrap());
        pipe.fill(b"x"[..].into()).unwrap();
        let splice = || pipe.drain(&near, 1, false);
        let is_pending = || {
            let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
            let set = status.lines().find_map(|line| line.strip_prefix("SigPnd:")).unwrap();
            u64::from_str_radix(set.trim(), 16).unwrap() & 1 << (libc::SIGPIPE - 1) != 0
        };
        // Tests ignore the signal, so it shows only while it is blocked.
        let outer = without_sigpipe(|| {
            assert_eq!((without_sigpipe(splice), is_pending()), (Err(Errno::PIPE), false));
            assert_eq!((splice(), is_pending()), (Err(Errno::PIPE), true));
            assert_eq!((without_sigpipe(splice), is_pending()), (Err(Errno::PIPE), true));
            Ok(())
        });
        assert_eq!(outer, Ok(()));
    }

    #[test]
    fn a_longer_round_trip_takes_a_longer_message() {
        let pays = |len, micros| pays(len, Duration::from_micros(micros));
        assert!(pays(256 << 10, 5) && !pays(64 << 10, 5));
        assert!(pays(1 << 20, 50) && !pays(256 << 10, 50));
    }
}

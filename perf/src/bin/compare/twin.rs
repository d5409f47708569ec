//! The C program's 8-byte cases over shared memory, written on the safe Rust API.

use anyhow::{Result, anyhow, bail, ensure};
use ferrule_perf::{pin, two_cpus};
use rustix::time::{ClockId, clock_gettime};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};
use ucp::{Address, Context, Endpoint, Receiving, Settings};

/// As the first argument, it makes `compare` run a case of these and nothing else.
pub const FLAG: &str = "--twin";

const DATA: u64 = 1;
const ACK: u64 = 2;
const VERDICT: u64 = 3;
const WINDOW: usize = 64;
const BATCH: usize = 128 * WINDOW;

type Buffer = Box<[u8]>;

struct Side {
    peer: Endpoint,
    leads: bool,
    sequence: u64,
    /// Made beforehand, as the C program's are.
    window: (Vec<Buffer>, Vec<Receiving<Buffer>>),
}

impl Side {
    fn next(&mut self) -> [u8; 8] {
        self.sequence += 1;
        self.sequence.to_ne_bytes()
    }

    fn ping_pong(&mut self) -> Result<()> {
        let mut received = [0; 8];
        for _ in 0..BATCH / 2 {
            let message = self.next();
            if self.leads {
                self.peer.send(DATA, &message)?;
            }
            self.peer.worker().recv(DATA, &mut received)?;
            ensure!(received == message, "a message arrived damaged or out of order");
            if !self.leads {
                self.peer.send(DATA, &message)?;
            }
        }
        Ok(())
    }

    fn windows(&mut self) -> Result<()> {
        let worker = self.peer.worker().clone();
        let (mut buffers, mut receives) = std::mem::take(&mut self.window);
        for _ in 0..BATCH / WINDOW {
            if self.leads {
                for _ in 0..WINDOW {
                    let message = self.next();
                    self.peer.send(DATA, &message)?;
                }
                worker.recv(ACK, &mut [])?;
                continue;
            }
            receives.extend(buffers.drain(..).map(|buffer| worker.start_recv(DATA, buffer)));
            for receive in receives.drain(..) {
                let (_, buffer) = receive.wait()?;
                ensure!(*buffer == self.next(), "a message arrived damaged or out of order");
                buffers.push(buffer);
            }
            self.peer.send(ACK, &[])?;
        }
        self.window = (buffers, receives);
        Ok(())
    }

    /// Nanoseconds for each message, over batches that fill the leader's `seconds`. As in the C
    /// program, those from which the CPUs were taken are left out, unless nearly all are such.
    fn time(&mut self, batch: fn(&mut Self) -> Result<()>, seconds: f64) -> Result<f64> {
        let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
        let (mut all, mut clean, mut more) = (Vec::new(), Vec::new(), [1]);
        while more == [1] {
            let (cpu, start) = (cpu_time()?, Instant::now());
            batch(self)?;
            let took = start.elapsed().as_secs_f64();
            let mut is_clean = [((cpu_time()? - cpu).as_secs_f64() >= 0.95 * took).into()];
            all.push(took);
            if !self.leads {
                self.peer.send(VERDICT, &is_clean)?;
                self.peer.worker().recv(VERDICT, &mut more)?;
                continue;
            }
            let is_ours_clean = is_clean == [1];
            self.peer.worker().recv(VERDICT, &mut is_clean)?;
            clean.extend((is_ours_clean && is_clean == [1]).then_some(took));
            more = [(all.iter().sum::<f64>() < seconds).into()];
            self.peer.send_sync(VERDICT, &more)?;
        }
        let counted = if 4 * clean.len() > all.len() { clean } else { all };
        Ok(counted.iter().sum::<f64>() * 1e9 / (counted.len() * BATCH) as f64)
    }
}

/// Takes `CASE -t SECONDS`, and prints what the C program would.
pub fn run(arguments: &[String]) -> Result<()> {
    let [case, _, seconds] = arguments else { bail!("{FLAG} takes a case, -t and the seconds") };
    let batch = if case == "tag_lat" { Side::ping_pong } else { Side::windows };
    let (seconds, cpus) = (seconds.parse::<f64>()?, two_cpus()?);
    let side = move |rank: usize, tell: Sender<Address>, hear: Receiver<Address>| {
        pin(cpus[rank])?;
        let worker = Context::with_settings(Settings::default().set("TLS", "shm")?)?.worker()?;
        tell.send(worker.address().clone())?;
        let window = (vec![Buffer::from([0; 8]); WINDOW], Vec::with_capacity(WINDOW));
        let peer = worker.connect(&hear.recv()?)?;
        let mut side = Side { peer, leads: rank == 0, sequence: 0, window };
        side.time(batch, seconds / 5.0)?;
        side.time(batch, seconds)
    };
    let ((to_follower, from_leader), (to_leader, from_follower)) = (channel(), channel());
    let follower = std::thread::spawn(move || side(1, to_leader, from_leader));
    println!("{:.2} ns", side(0, to_follower, from_follower)?);
    follower.join().map_err(|_| anyhow!("the follower panicked"))?.map(drop)
}

//! A parameter server. In each round every worker pushes a gradient for every key to the server
//! that holds the key, and pulls back the sum of all workers' gradients.
//!
//! Rank 0 is the scheduler, the servers come next, and the other ranks are workers. Start them in
//! any order, on any hosts, or all at once with `mpirun` or `srun`:
//!
//!     cargo build --release -p ferrule-ucp --features efa --example parameter_server
//!     export MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 WORLD_SIZE=3
//!     for rank in 2 1 0; do RANK=$rank target/release/examples/parameter_server & done; wait
//!
//! The arguments are `[SERVERS [KEYS [ROUNDS]]]`. Nothing here depends on the transport: Ferrule
//! splits a megabyte into EFA's packets, or has the receiver read it by RDMA.

use std::ops::Range;
use std::time::{Duration, Instant};
use ucp::{Job, Request};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const VALUE_BYTES: usize = 1_024_000;
const PATIENCE: Duration = Duration::from_secs(60);

struct Plan {
    servers: Range<usize>,
    workers: Range<usize>,
    keys: usize,
    rounds: usize,
}

impl Plan {
    fn server_of(&self, key: usize) -> usize {
        self.servers.start + key % self.servers.len()
    }
}

fn main() -> std::process::ExitCode {
    run().inspect_err(|why| eprintln!("parameter_server: {why}")).map_or(1, |()| 0).into()
}

fn run() -> Result<()> {
    let argument = |n, default| std::env::args().nth(n).map_or(Ok(default), |text| text.parse());
    let (servers, keys, rounds) = (argument(1, 1)?, argument(2, 40)?, argument(3, 100)?);
    let roles = format!("rank 0 is the scheduler, ranks up to {servers} serve, and the rest work");
    let job = Job::join().map_err(|why| format!("{why}; {roles}"))?;
    let plan = Plan { servers: 1..servers + 1, workers: servers + 1..job.size(), keys, rounds };
    if plan.servers.is_empty() || plan.workers.is_empty() {
        return Err(format!("there must be a server and a worker; {roles}").into());
    }

    job.barrier()?;
    let start = Instant::now();
    if plan.servers.contains(&job.rank()) {
        serve(&job, &plan)?;
    } else if plan.workers.contains(&job.rank()) {
        work(&job, &plan)?;
    }
    job.barrier()?;

    if job.rank() == 0 {
        let bits = 8 * 2 * VALUE_BYTES * keys * rounds * plan.workers.len();
        let rate = bits as f64 / start.elapsed().as_secs_f64() / 1e9;
        println!("{rate:.2} Gbit/s pushed and pulled");
    }
    Ok(())
}

/// Each key has one buffer, which goes out as the push and comes back as the pull.
fn work(job: &Job, plan: &Plan) -> Result<()> {
    let mut buffers = vec![vec![0; VALUE_BYTES]; plan.keys];
    for round in 0..plan.rounds {
        let mut pushes = Vec::new();
        for (key, mut buffer) in buffers.drain(..).enumerate() {
            let values = buffer.as_chunks_mut().0.iter_mut().zip(gradient(round, key, job.rank()));
            values.for_each(|(bytes, value)| *bytes = value.to_le_bytes());
            pushes.push(job.endpoint(plan.server_of(key)).start_send(tag(key, job.rank()), buffer));
        }
        let mut pulls = Vec::new();
        for (key, push) in pushes.into_iter().enumerate() {
            let buffer = finish(push, plan.server_of(key))?;
            pulls.push(job.worker().start_recv(tag(key, job.rank()), buffer));
        }
        for (key, pull) in pulls.into_iter().enumerate() {
            let (_, sum) = finish(pull, plan.server_of(key))?;
            let values =
                sum.as_chunks().0.iter().zip(gradient(round, key, plan.workers.clone().sum()));
            if values.filter(|(bytes, value)| **bytes != value.to_le_bytes()).count() > 0 {
                return Err(format!("key {key} is wrong in round {round}").into());
            }
            buffers.push(sum);
        }
    }
    let transport = job.endpoint(plan.servers.start).transport().unwrap_or("nothing");
    println!("rank {} verified {} rounds over {transport}", job.rank(), plan.rounds);
    Ok(())
}

/// Each key has a buffer for each worker, which comes in as the push and goes back as the pull.
fn serve(job: &Job, plan: &Plan) -> Result<()> {
    let keys = (0..plan.keys).filter(|&key| plan.server_of(key) == job.rank());
    let slots =
        Vec::from_iter(keys.flat_map(|key| plan.workers.clone().map(move |rank| (key, rank))));
    let mut buffers = vec![vec![0; VALUE_BYTES]; slots.len()];
    for _ in 0..plan.rounds {
        let receive = |(&(key, rank), buffer)| job.worker().start_recv(tag(key, rank), buffer);
        let mut pushes =
            Vec::from_iter(slots.iter().zip(buffers.drain(..)).map(receive)).into_iter();
        let mut pulls = Vec::new();
        for of_one_key in slots.chunks(plan.workers.len()) {
            let arrived = of_one_key
                .iter()
                .zip(&mut pushes)
                .map(|(&(_, rank), push)| Ok(finish(push, rank)?.1));
            let mut gradients = arrived.collect::<Result<Vec<_>>>()?;
            replace_each_by_sum(&mut gradients);
            for (&(key, rank), sum) in of_one_key.iter().zip(gradients) {
                pulls.push((job.endpoint(rank).start_send(tag(key, rank), sum), rank));
            }
        }
        for (pull, rank) in pulls {
            buffers.push(finish(pull, rank)?);
        }
    }
    Ok(())
}

fn tag(key: usize, worker: usize) -> u64 {
    (key as u64) << 32 | worker as u64
}

/// Waits for an operation, and names the peer that let it down.
fn finish<T, B: Send>(request: Request<T, B>, peer: usize) -> Result<T> {
    Ok(request.wait_timeout(PATIENCE).map_err(|why| format!("rank {peer}: {why}"))?)
}

/// Made-up values that are linear in `rank`, so that a worker knows what their sum must be.
fn gradient(round: usize, key: usize, rank: usize) -> impl Iterator<Item = u32> {
    let seed = (round << 20 | key).wrapping_mul(0x9e37_79b9) as u32;
    (0..VALUE_BYTES as u32 / 4).map(move |index| (index ^ seed).wrapping_mul(rank as u32))
}

fn replace_each_by_sum(gradients: &mut [Vec<u8>]) {
    let [sum, others @ ..] = gradients else { return };
    for other in &*others {
        for (total, part) in sum.as_chunks_mut().0.iter_mut().zip(other.as_chunks().0) {
            *total =
                u32::from_le_bytes(*total).wrapping_add(u32::from_le_bytes(*part)).to_le_bytes();
        }
    }
    others.iter_mut().for_each(|other| other.copy_from_slice(sum));
}

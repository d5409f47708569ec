//! What operations on all of a worker's endpoints cost for each, as there come to be more of them.

use anyhow::{Result, ensure};
use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;
use std::time::Instant;
use ucp::{Access, Address, Context, Endpoint, Request, Settings};

/// Times one worker that has many connections to another, over TCP on loopback.
#[derive(Parser)]
struct Options {
    /// The numbers of endpoints to compare. Each takes two descriptors
    #[arg(default_values_t = [500, 8000])]
    counts: Vec<usize>,
}

type Times = Vec<(&'static str, f64)>;

fn context() -> Result<Context> {
    let mut settings = Settings::default();
    Ok(Context::with_settings(settings.set("TLS", "tcp")?.set("NET_DEVICES", "lo")?)?)
}

fn serve(card: mpsc::Sender<(Address, Vec<u8>)>, is_over: &AtomicBool) -> Result<()> {
    let context = context()?;
    let (worker, memory) = (context.worker()?, context.allocate(8, Access::ReadWrite)?);
    card.send((worker.address().clone(), memory.pack_key()))?;
    while !is_over.load(Relaxed) {
        worker.progress();
    }
    Ok(())
}

fn wait_for_all(requests: impl Iterator<Item = Request<(), ()>>) -> Result<()> {
    Ok(Vec::from_iter(requests).into_iter().try_for_each(Request::wait)?)
}

/// Each step's microseconds for an endpoint.
fn measure(count: usize, (address, key): (Address, Vec<u8>)) -> Result<Times> {
    let context = context()?;
    let (worker, key) = (context.worker()?, context.unpack_key(&key)?);
    let (mut times, mut start) = (Times::new(), Instant::now());
    let mut lap = |step| {
        let took = std::mem::replace(&mut start, Instant::now()).elapsed();
        times.push((step, took.as_secs_f64() * 1e6 / count as f64));
    };
    let put = |endpoint: &Endpoint| drop(endpoint.post_put(&key, 0, &[1; 8]));

    let endpoints = (0..count).map(|_| worker.connect(&address));
    let mut endpoints = endpoints.collect::<Result<Vec<_>, _>>()?;
    wait_for_all(endpoints.iter().map(Endpoint::start_establish))?;
    lap("Connect");
    for endpoint in &endpoints {
        put(endpoint);
        worker.fence()?;
    }
    lap("Put and fence");
    worker.flush()?;
    lap("Flush the worker");
    endpoints.iter().for_each(put);
    wait_for_all(endpoints.iter().map(Endpoint::start_flush))?;
    lap("Put and flush");
    endpoints.iter().for_each(put);
    wait_for_all(endpoints.drain(count / 2..).map(Endpoint::start_close))?;
    lap("Put, and close half");
    drop((endpoints, worker));
    lap("End the worker");
    Ok(times)
}

fn run(count: usize) -> Result<Times> {
    let ((card, cards), is_over) = (mpsc::channel(), AtomicBool::new(false));
    thread::scope(|threads| {
        let server = threads.spawn(|| serve(card, &is_over));
        let times = cards.recv().map_err(Into::into).and_then(|card| measure(count, card));
        is_over.store(true, Relaxed);
        server.join().expect("it does not panic").and(times)
    })
}

fn main() -> Result<()> {
    let Options { counts } = Options::parse();
    ensure!(!counts.contains(&0), "a count must not be zero");
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let columns = counts.iter().map(|&count| run(count)).collect::<Result<Vec<_>>>()?;
    let heads = String::from_iter(counts.iter().map(|count| format!("{count:>10}")));
    println!("{:<24}{heads}", "µs for each endpoint of");
    for (row, (step, _)) in columns[0].iter().enumerate() {
        let cells = columns.iter().map(|times| format!("{:>10.1}", times[row].1));
        println!("{step:<24}{}", String::from_iter(cells));
    }
    Ok(())
}

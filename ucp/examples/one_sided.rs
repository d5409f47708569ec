//! The ranks take numbered seats in rank 0's memory, which does nothing to help them.
//!
//!     cargo build -p ferrule-ucp --example one_sided
//!     mpirun -n 4 target/debug/examples/one_sided

use ucp::{Access, Atomic, Job};

/// The region holds a counter of the seats that are taken, and then the seats.
const COUNTER: usize = 0;
const SEATS: usize = 8;

fn main() -> ucp::Result<()> {
    let job = Job::join()?;
    let context = job.worker().context();

    // Whoever has a region's key can access it, for as long as its owner keeps it.
    let allocate = || context.allocate(SEATS + 8 * job.size(), Access::ReadWrite);
    let region = (job.rank() == 0).then(allocate).transpose()?;
    let keys = job.all_gather(&region.as_ref().map(ucp::Memory::pack_key).unwrap_or_default())?;
    let (owner, key) = (job.endpoint(0), context.unpack_key(&keys[0])?);

    let seat = owner.atomic(&key, COUNTER, Atomic::Add(1u64))? as usize;
    owner.put(&key, SEATS + 8 * seat, &(job.rank() as u64).to_le_bytes())?;
    job.barrier()?;

    let mut seats = vec![[0; 8]; job.size()];
    owner.get(&key, SEATS, seats.as_flattened_mut())?;
    let ranks = Vec::from_iter(seats.into_iter().map(u64::from_le_bytes));
    println!("rank {} has seat {seat} of {ranks:?}", job.rank());

    // The region must outlast the last get.
    job.barrier()
}

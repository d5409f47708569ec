//! Each rank's megabyte travels round a ring of all, and comes home.
//!
//!     cargo build -p ferrule-ucp --example ring
//!     srun --mpi=pmix -n 5 target/debug/examples/ring

const TAG: u64 = 1;
const LEN: usize = 1 << 20;

fn main() -> ucp::Result<()> {
    let job = ucp::Job::join()?;
    let (rank, size) = (job.rank(), job.size());
    let next = job.endpoint((rank + 1) % size);

    let (mut outgoing, mut incoming) = (vec![rank as u8; LEN], vec![0; LEN]);
    for hops in 1..=size {
        // All ranks send at once, so each must be receiving too. A scope overlaps the two.
        job.worker().scope(|scope| {
            scope.send(next, TAG, &outgoing);
            scope.recv(TAG, &mut incoming);
            Ok(())
        })?;
        let origin = (rank + size - hops) % size;
        assert!(incoming == vec![origin as u8; LEN], "the message of rank {origin} was damaged");
        std::mem::swap(&mut outgoing, &mut incoming);
    }

    let transport = next.transport().unwrap_or("nothing");
    job.barrier()?;
    println!("rank {rank} of {size} passed the ring on over {transport}");
    Ok(())
}

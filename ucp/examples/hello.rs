//! Every rank greets rank 0.
//!
//!     cargo build -p ferrule-ucp --example hello
//!     mpirun -n 4 target/debug/examples/hello

fn main() -> ucp::Result<()> {
    let job = ucp::Job::join()?;
    let greeting = format!("hello from rank {} of {}", job.rank(), job.size());
    let sending = job.endpoint(0).start_send(job.rank() as u64, greeting.into_bytes());
    if job.rank() == 0 {
        for rank in 0..job.size() {
            let (_tag, bytes) = job.worker().recv_vec(rank as u64)?;
            println!("{}", String::from_utf8_lossy(&bytes));
        }
    }
    sending.wait()?;
    job.barrier()
}

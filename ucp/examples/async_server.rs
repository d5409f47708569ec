//! Answers each line of each client in capitals, with a task for each client.
//!
//!     cargo run -p ferrule-ucp --features tokio --example async_server 127.0.0.1:13337

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use ucp::{Context, Endpoint, Multi};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = std::env::args().nth(1).ok_or("usage: async_server ADDRESS:PORT")?;
    let worker = Context::new()?.shared_worker()?;
    worker.attach_to_tokio()?;
    let listener = worker.listen(address.parse()?)?;
    println!("listening at {}", listener.local_address());
    loop {
        let client = listener.next_caller().await?.accept()?;
        // A client that dies ends its own task, and no other.
        tokio::spawn(async {
            serve(client).await.inspect_err(|why| eprintln!("lost a client: {why}"))
        });
    }
}

async fn serve(client: Endpoint<Multi>) -> std::io::Result<()> {
    let mut lines = BufReader::new(client.into_stream()).lines();
    while let Some(line) = lines.next_line().await? {
        let stream = lines.get_mut();
        stream.write_all(format!("{}\n", line.to_uppercase()).as_bytes()).await?;
        stream.flush().await?;
    }
    Ok(())
}

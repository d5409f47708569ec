//! Sends its arguments to `async_server`, and prints the answers.
//!
//!     cargo run -p ferrule-ucp --features tokio --example async_client 127.0.0.1:13337 hello world

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let address = arguments.next().ok_or("usage: async_client ADDRESS:PORT [WORD]...")?;
    let worker = ucp::Context::new()?.worker()?;
    worker.attach_to_tokio()?;

    // Only the greeting goes to the port. The bytes take the best transport that the two share.
    let mut server = BufReader::new(worker.call(address.parse()?)?.into_stream());
    for word in arguments {
        server.write_all(format!("{word}\n").as_bytes()).await?;
        server.flush().await?;
        let mut answer = String::new();
        server.read_line(&mut answer).await?;
        print!("{answer}");
    }
    Ok(server.shutdown().await?)
}

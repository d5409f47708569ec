//! Trying a device before relying on it.

use super::link::Link;
use super::port::Tag;
use super::wire::Token;
use std::time::{Duration, Instant};
use ucs::{Result, Span, bail, stopwatch::Stopwatch};

/// Sends a packet of the greatest length from `link` to itself.
pub fn run(mut link: Link, timeout: Duration) -> Result<()> {
    let packet: Vec<u8> = (0..link.limits.packet).map(|at| (at % 251) as u8).collect();
    let name = link.port.name().to_vec();
    let itself = link.acquire(&name)?;
    link.send(itself, Token::NONE, [packet[..].into(), Span::EMPTY, Span::EMPTY]);
    let (mut stopwatch, mut completions, mut arrived) =
        (Stopwatch::start(Instant::now()), Vec::new(), false);
    while !(arrived && link.is_flushed()) {
        link.port.poll(&mut completions);
        for completion in completions.drain(..) {
            if let Tag::Receive(id) = completion.tag {
                let echo = link.received(id, Ok(completion.result?));
                arrived |= echo.is_some_and(|echo| echo.to_vec() == packet);
            } else if let Tag::Send(id) = completion.tag {
                link.sent(id, completion.result);
            }
        }
        link.retry(true);
        if let Some((_, error)) = link.failures.pop() {
            return Err(error);
        } else if stopwatch.read(Instant::now()) >= timeout {
            bail!(TimedOut, "it did not arrive intact within {timeout:?}");
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    Ok(())
}

//! The two ends of the tests of tags, active messages and streams.

use super::payload::{Pattern, Payload};
use super::pipeline::{Attempt, Operations, Pipeline};
use super::spec::{ReceiveMode, Spec, Test};
use anyhow::{Context, Result, ensure};
use ucp::{Endpoint, Filter, Received, Threading};

/// Threads may share a worker, so each has tags and an active-message id of its own.
#[derive(Clone, Copy)]
pub struct Channel(pub u16);

impl Channel {
    const DATA_BITS: u64 = 0xffff_ffff;

    fn data_tag(self) -> u64 {
        u64::from(self.0) << 32 | 0x1337
    }

    /// Outside every filter of data, wildcards included.
    pub fn control_tag(self) -> u64 {
        self.data_tag() | 1 << 63
    }
}

pub fn sender<'a, P: Payload, M: Threading>(
    spec: &'a Spec,
    channel: Channel,
    to: &'a Endpoint<M>,
) -> Pipeline<'a> {
    let tag = channel.data_tag();
    let mut header = vec![0; spec.header_size];
    let start = move |mut payload: P, number| {
        if spec.verify {
            payload.stamp(number);
            header_pattern(spec, number).write(&mut header);
        }
        Ok(Attempt::Started(match spec.test {
            Test::TagSyncLat | Test::TagSyncBw => to.start_send_sync(tag, payload),
            Test::UcpAmLat | Test::UcpAmBw => to.start_send_active(channel.0, &header, payload),
            Test::StreamLat | Test::StreamBw => to.start_stream_send(payload),
            _ => to.start_send(tag, payload),
        }))
    };
    Pipeline::of_requests(spec.buffers(), start, |payload, _| Ok(payload))
}

pub fn receiver<'a, P: Payload, M: Threading>(
    spec: &'a Spec,
    channel: Channel,
    from: &'a Endpoint<M>,
) -> Pipeline<'a> {
    let (worker, size) = (from.worker(), spec.size());
    let is_stream = matches!(spec.test, Test::StreamLat | Test::StreamBw);
    if is_stream && spec.receive_mode == ReceiveMode::RecvData {
        return Pipeline::new(Pieces { spec, from, piece: Vec::new(), read: 0, block: None });
    }
    let ignored = if spec.wildcard { Channel::DATA_BITS } else { 0 };
    let filter = Filter::masked(channel.data_tag(), !ignored);
    let start = move |payload: P, number| {
        Ok(match spec.test {
            Test::UcpAmLat | Test::UcpAmBw => match worker.next_active(channel.0).now() {
                Some(mut message) => {
                    if spec.verify {
                        verify_header(spec, message.header(), number)
                            .with_context(|| format!("the header of message {number} is wrong"))?;
                    }
                    Attempt::Started(message.start_recv(payload))
                }
                None => Attempt::NotYet(payload),
            },
            _ if is_stream => Attempt::Started(from.start_stream_recv(payload)),
            _ if spec.unexpected && worker.probe(filter).now().is_none() => {
                Attempt::NotYet(payload)
            }
            _ => Attempt::Started(worker.start_recv(filter, payload)),
        })
    };
    let finish = move |(Received { len, .. }, mut payload): (Received, P), number| {
        ensure!(len == size, "message {number} has {len} bytes, where {size} were sent");
        if spec.verify {
            payload.verify(number)?;
        }
        Ok(payload)
    };
    Pipeline::of_requests(spec.buffers(), start, finish)
}

/// It goes on where the payload ends, so that neither passes for the other.
fn header_pattern(spec: &Spec, number: u64) -> Pattern {
    Pattern::of(number).skip(spec.size())
}

fn verify_header(spec: &Spec, header: &[u8], number: u64) -> Result<()> {
    let (len, size) = (header.len(), spec.header_size);
    ensure!(len == size, "it has {len} bytes, where {size} were sent");
    header_pattern(spec, number).check(header)
}

/// Counts messages off a stream that is taken in whatever pieces have arrived.
struct Pieces<'a, M: Threading> {
    spec: &'a Spec,
    from: &'a Endpoint<M>,
    piece: Vec<u8>,
    read: usize,
    /// The message that has begun to arrive, and how much of it is missing.
    block: Option<(Pattern, usize)>,
}

impl<M: Threading> Operations for Pieces<'_, M> {
    fn start(&mut self, _: u64) -> Result<bool> {
        Ok(false)
    }

    fn finish(&mut self, number: u64) -> Result<bool> {
        let (pattern, missing) = self.block.get_or_insert((Pattern::of(number), self.spec.size()));
        while *missing > 0 {
            if self.read == self.piece.len() {
                let Some(piece) = self.from.stream_data().now() else { return Ok(false) };
                (self.piece, self.read) = (piece?, 0);
            }
            let len = (self.piece.len() - self.read).min(*missing);
            if self.spec.verify {
                pattern.check(&self.piece[self.read..][..len])?;
            }
            self.read += len;
            *missing -= len;
        }
        self.block = None;
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::super::options::Flags;
    use super::*;
    use clap::{Args, FromArgMatches};

    #[test]
    fn a_wrong_or_short_header_fails_verification() -> Result<()> {
        let words = "ferrule -t ucp_am_bw -s 0 -H 4 --verify".split(' ');
        let matches = Flags::augment_args(clap::Command::default()).try_get_matches_from(words)?;
        let spec = &Spec::plan(&Flags::from_arg_matches(&matches)?, 1)?[0];
        let context =
            ucp::Context::with_settings(ucp::Settings::default().set("UCX_TLS", "self")?)?;
        let worker = context.worker()?;
        let endpoint = worker.connect(worker.address())?;
        for header in [&[0; 4][..], &[]] {
            endpoint.send_active(0, header, &[])?;
            while worker.progress() {}
            let error = receiver::<Vec<u8>, _>(spec, Channel(0), &endpoint).receive().unwrap_err();
            assert!(error.to_string().contains("the header of message 0"), "{error:#}");
        }
        Ok(())
    }
}

//! One worker's application: it starts random operations, and has the model judge each outcome.

use super::model::{MAX_LEN, Message, Model, Path, Window, pattern};
use crate::{Access, Atomic, Endpoint, ErrorKind, Failed, Filter, RemoteKey, Request, Worker};
use std::collections::BTreeMap;
use std::ops::Range;

/// A window has a counter, and then bytes to put and get, of which the first word takes atomics too.
const WINDOW: usize = 30_000;
/// The low bits of a tag are one of a few colours, for receives to choose by.
const COLOURS: u64 = 4;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// It may be cancelled.
    Send,
    /// It may be cancelled, and may never find anything.
    Receive,
    /// The same, until its stream ends.
    Read(Path),
    Other,
}

trait Operation {
    fn is_complete(&self) -> bool;
    fn cancel(&mut self);
    fn conclude(self: Box<Self>, model: &mut Model, was_cancelled: bool);
}

impl<T, B: Send, F> Operation for (Request<T, B>, F)
where
    F: FnOnce(Result<T, Failed<B>>, &mut Model, bool),
{
    fn is_complete(&self) -> bool {
        self.0.is_complete()
    }

    fn cancel(&mut self) {
        self.0.cancel();
    }

    fn conclude(self: Box<Self>, model: &mut Model, was_cancelled: bool) {
        let result = self.0.wait();
        let kind = result.as_ref().err().map(|failed| failed.error.kind());
        self.1(result, model, was_cancelled && kind == Some(ErrorKind::Cancelled));
    }
}

/// Each with whether it has been cancelled.
#[derive(Default)]
struct Pending(Vec<(Role, Box<dyn Operation>, bool)>);

impl Pending {
    /// `judge` is also told whether the failure is one that `cancel` asked for.
    fn add<T: 'static, B: Send>(
        &mut self,
        role: Role,
        request: Request<T, B>,
        judge: impl FnOnce(Result<T, Failed<B>>, &mut Model, bool) + 'static,
    ) {
        self.0.push((role, Box::new((request, judge)), false));
    }

    /// An operation that must succeed on a sound path, with a value that passes `is_right`.
    fn expect<T: 'static, B: Send>(
        &mut self,
        path: Path,
        request: Request<T, B>,
        is_right: impl FnOnce(T) -> bool + 'static,
    ) {
        self.add(Role::Other, request, move |result, model, _| match result {
            Ok(value) => assert!(is_right(value), "a wrong value on {path:x?}"),
            Err(failed) => model.check_failure(path, &failed.error),
        });
    }
}

struct Channel {
    endpoint: Endpoint,
    path: Path,
    key: RemoteKey,
    /// What has been accessed since the last fence.
    unfenced: Vec<Range<usize>>,
}

pub struct Node {
    pub worker: Worker,
    random: fastrand::Rng,
    channels: Vec<Channel>,
    created: BTreeMap<u64, u64>,
    pending: Pending,
}

impl Node {
    pub fn new(worker: Worker, random: fastrand::Rng, model: &mut Model) -> Self {
        model.addresses.push(worker.address().clone());
        let (channels, created, pending) = Default::default();
        Self { worker, random, channels, created, pending }
    }

    pub fn id(&self) -> u64 {
        self.worker.address().worker_id()
    }

    /// Calls progress, and judges what has ended.
    pub fn turn(&mut self, model: &mut Model) -> bool {
        let mut is_busy = self.worker.progress();
        for (_, operation, was_cancelled) in self.pending.0.extract_if(.., |it| it.1.is_complete())
        {
            operation.conclude(model, was_cancelled);
            is_busy = true;
        }
        is_busy
    }

    fn draw_len(&mut self) -> usize {
        let most = [1, 50, 50, 50, 1000, 9000, 9000, 40_000, 40_000, MAX_LEN];
        let most = self.random.choice(most).unwrap();
        self.random.usize(..most)
    }

    /// Does one thing, to `peer` if that takes a new endpoint.
    pub fn act(&mut self, peer: &Worker, model: &mut Model) {
        if self.channels.is_empty() || self.random.u8(..25) == 0 {
            return self.connect(peer, model);
        }
        let index = self.random.usize(..self.channels.len());
        match self.random.u8(..100) {
            0..35 => self.send(index, model),
            35..50 => {
                let (mask, room) = (self.random.u64(..COLOURS), self.draw_len());
                let room = if self.random.u8(..4) == 0 { room } else { 40_000 };
                let colour = self.random.u64(..COLOURS);
                self.receive(colour, mask, room, model);
            }
            50..55 => drop(self.take_active(model)),
            55..62 => self.write_stream(index, model),
            62..67 => {
                let len = self.draw_len();
                self.read_stream(index, len, model);
            }
            67..85 => self.access(index, model),
            85..88 => self.flush_one(index, model),
            88..90 => self.flush(),
            90..96 => {
                let count = self.pending.0.len();
                let picked = self.pending.0.get_mut(self.random.usize(..=count));
                if let Some((
                    Role::Send | Role::Receive | Role::Read(_),
                    operation,
                    was_cancelled,
                )) = picked
                {
                    operation.cancel();
                    *was_cancelled = true;
                }
            }
            96 => model.unmap(self.channels[index].path),
            _ => self.close(index, model),
        }
    }

    fn connect(&mut self, peer: &Worker, model: &mut Model) {
        let (from, to) = (self.id(), peer.address().worker_id());
        let count = self.created.entry(to).or_default();
        let path = Path { from, to, nth: std::mem::replace(count, *count + 1) };
        let memory = peer.context().register(vec![0; WINDOW], Access::ReadWrite).unwrap();
        let key = self.worker.context().unpack_key(&memory.pack_key()).unwrap();
        model.windows.insert(path, Window { memory: Some(memory), expected: vec![0; WINDOW] });
        let endpoint = self.worker.connect(peer.address()).unwrap();
        self.channels.push(Channel { endpoint, path, key, unfenced: Vec::new() });
    }

    fn send(&mut self, index: usize, model: &mut Model) {
        let (tag, len) = (model.tick() * COLOURS + self.random.u64(..COLOURS), self.draw_len());
        let (Channel { endpoint, path, .. }, bytes) = (&self.channels[index], pattern(tag, 0, len));
        let (path, style) = (*path, self.random.u8(..8));
        let message = Message { path, len, is_active: style < 2, sent: None, taken: None };
        model.messages.insert(tag, message);
        let conclude = move |error: Option<crate::Error>, model: &mut Model, is_cancelled: bool| {
            error.iter().filter(|_| !is_cancelled).for_each(|it| model.check_failure(path, it));
            let sent = error.map_or(Ok(()), |error| Err(error.kind()));
            model.messages.get_mut(&tag).unwrap().sent = Some(sent);
        };
        let request = match style {
            0 => endpoint.start_send_active(0, &tag.to_le_bytes(), bytes),
            1 => endpoint.start_send_active(0, &tag.to_le_bytes().repeat(1024), bytes),
            2 => endpoint.start_send_sync(tag, bytes),
            3 => {
                let runs: Vec<_> = bytes.chunks(self.random.usize(1..7000).max(len / 50)).collect();
                let judge = move |result: Result<_, Failed<_>>, model: &mut Model, is_cancelled| {
                    conclude(result.err().map(Into::into), model, is_cancelled)
                };
                return self.pending.add(Role::Send, endpoint.start_send(tag, runs), judge);
            }
            _ => endpoint.start_send(tag, bytes),
        };
        self.pending.add(Role::Send, request, move |result, model, is_cancelled| {
            conclude(result.err().map(Into::into), model, is_cancelled)
        });
    }

    fn receive(&mut self, colour: u64, mask: u64, room: usize, model: &mut Model) {
        let (me, posted) = (self.id(), model.tick());
        let request = self.worker.start_recv(Filter::masked(colour, mask), vec![0; room]);
        self.pending.add(Role::Receive, request, move |result, model, is_cancelled| {
            let (is_whole, (received, bytes)) = match result {
                Ok(whole) => (true, whole),
                Err(Failed { received: Some(received), buffer, .. }) => (false, (received, buffer)),
                Err(_) if is_cancelled => return,
                Err(failed) => return model.check_any_failure(me, &failed.error),
            };
            assert_eq!((received.tag ^ colour) & mask, 0);
            assert_eq!(received.len, model.messages[&received.tag].len);
            assert_eq!(is_whole, received.len <= room);
            model.check_arrival(me, received.tag, &bytes[..received.len.min(room)], room);
            model.take(received.tag, (posted, mask));
        });
    }

    fn take_active(&mut self, model: &mut Model) -> bool {
        let Some(mut message) = self.worker.next_active(0).now() else { return false };
        let (me, words) = (self.id(), message.header().as_chunks().0);
        let (tag, size) = (u64::from_le_bytes(words[0]), message.data_len());
        assert!(words.iter().all(|word| *word == words[0]));
        let now = model.tick();
        model.take(tag, (now, 0));
        if self.random.u8(..4) > 0 {
            let request = message.start_recv(vec![0; size]);
            self.pending.add(Role::Other, request, move |result, model, _| match result {
                Ok((_, bytes)) => model.check_arrival(me, tag, &bytes, usize::MAX),
                Err(failed) => model.check_failure(model.messages[&tag].path, &failed.error),
            });
        }
        true
    }

    fn write_stream(&mut self, index: usize, model: &mut Model) {
        let (len, Channel { endpoint, path, .. }) = (self.draw_len(), &self.channels[index]);
        let stream = model.streams.entry(*path).or_default();
        let bytes = pattern(path.seed(), stream.written, len);
        stream.written += len;
        self.pending.expect(*path, endpoint.start_stream_send(bytes), |_| true);
    }

    fn read_stream(&mut self, index: usize, len: usize, model: &mut Model) {
        let Channel { endpoint, path, .. } = &self.channels[index];
        let (path, request) = (path.reversed(), endpoint.start_stream_recv(vec![0; len]));
        model.streams.entry(path).or_default();
        self.pending.add(Role::Read(path), request, move |result, model, is_cancelled| {
            let stream = model.streams.get_mut(&path).unwrap();
            match result {
                Ok((received, bytes)) => {
                    let expected = pattern(path.seed(), stream.read, received.len);
                    assert!(bytes[..received.len] == *expected, "wrong bytes on {path:x?}");
                    stream.read += received.len;
                }
                Err(_) if is_cancelled => {}
                // The stream must have ended short of this read.
                Err(_) => {
                    let is_early = stream.written - stream.read >= len && !stream.is_broken;
                    stream.is_broken = true;
                    assert!(!is_early || !model.is_sound(path), "{path:x?} has ended early");
                }
            }
        });
    }

    fn access(&mut self, index: usize, model: &mut Model) {
        let len = self.draw_len().min(WINDOW - 8);
        let start = if self.random.u8(..3) == 0 { 8 } else { self.random.usize(8..=WINDOW - len) };
        let Channel { endpoint, path, key, unfenced } = &mut self.channels[index];
        let (seed, style, path) = (model.tick(), self.random.u8(..6), *path);
        let expected = &mut model.windows.get_mut(&path).unwrap().expected;
        if style < 2 {
            let (at, add) = (self.random.usize(..2) * 8, Atomic::Add(seed));
            let word = expected[at..].first_chunk_mut().unwrap();
            let old = u64::from_ne_bytes(*word);
            *word = old.wrapping_add(seed).to_ne_bytes();
            return match style {
                0 => self.pending.expect(path, endpoint.post_atomic(key, at, add), |()| true),
                _ => self
                    .pending
                    .expect(path, endpoint.start_atomic(key, at, add), move |it| it == old),
            };
        }
        if unfenced.iter().any(|other| other.start < start + len && start < other.end) {
            self.worker.fence().unwrap();
            unfenced.clear();
        }
        unfenced.push(start..start + len);
        let (expected, bytes) = (&mut expected[start..][..len], pattern(seed, 0, len));
        if style < 4 {
            let (request, expected) =
                (endpoint.start_get(key, start, vec![0; len]), expected.to_vec());
            return self.pending.expect(path, request, move |bytes| bytes == expected);
        }
        expected.copy_from_slice(bytes);
        let put = if style == 4 { Endpoint::start_put } else { Endpoint::post_put };
        self.pending.expect(path, put(endpoint, key, start, bytes), |_| true);
    }

    /// Whatever has befallen the endpoint, a flush that succeeds vouches for the atomics before it.
    fn flush_one(&mut self, index: usize, model: &Model) {
        let counter = |bytes: &[u8]| u64::from_ne_bytes(*bytes.first_chunk().unwrap());
        let Channel { ref endpoint, path, .. } = self.channels[index];
        let least = counter(&model.windows[&path].expected);
        self.pending.add(Role::Other, endpoint.start_flush(), move |result, model, _| {
            match (result, &model.windows[&path].memory) {
                (Ok(()), Some(memory)) => assert!(counter(&memory.to_vec()) >= least, "{path:x?}"),
                (Ok(()), None) => {}
                (Err(failed), _) => model.check_failure(path, &failed.error),
            }
        });
    }

    fn flush(&mut self) {
        let me = self.id();
        self.pending.add(Role::Other, self.worker.start_flush(), move |result, model, _| {
            result.unwrap_or_else(|failed| model.check_any_failure(me, &failed.error))
        });
    }

    fn close(&mut self, index: usize, model: &mut Model) {
        let Channel { endpoint, path, .. } = self.channels.swap_remove(index);
        model.streams.entry(path.reversed()).or_default().is_broken = true;
        model.streams.entry(path).or_default().is_closed = true;
        self.pending.expect(path, endpoint.start_close(), |()| true);
    }

    pub fn abort_one(&mut self, model: &mut Model) {
        if let Some(Channel { endpoint, path, .. }) = self.channels.pop() {
            model.disturb(path.from, path.to);
            endpoint.abort();
        }
    }

    /// Ends the worker as the exit of its process would.
    pub fn exit(self, model: &mut Model) {
        let me = self.id();
        model.gone.insert(me);
        drop((self.pending, self.channels));
        self.worker.exit();
        model
            .windows
            .iter_mut()
            .filter(|(path, _)| path.to == me)
            .for_each(|it| it.1.memory = None);
    }

    /// Receives whatever is waiting, and says whether anything was.
    pub fn take_everything(&mut self, model: &mut Model) -> bool {
        let waiting = self.worker.probe(Filter::ANY).now();
        waiting.inspect(|message| self.receive(0, 0, message.len, model)).is_some()
            | self.take_active(model)
    }

    pub fn has_finished_sending(&self, model: &Model) -> bool {
        self.pending.0.iter().all(|&(role, ..)| match role {
            Role::Read(path) => !model.has_ended(path),
            role => role == Role::Receive,
        })
    }

    pub fn is_idle(&self) -> bool {
        self.pending.0.is_empty()
    }

    /// Withdraws the receives, reads the rest of each stream, and flushes.
    pub fn wrap_up(&mut self, model: &mut Model) {
        // The last first, so that no read is served by the cancelling of the one before.
        for (_, operation, was_cancelled) in self.pending.0.iter_mut().rev() {
            operation.cancel();
            *was_cancelled = true;
        }
        while self.turn(model) {}
        for index in 0..self.channels.len() {
            let path = self.channels[index].path.reversed();
            let is_sound = model.is_sound(path);
            let stream = model.streams.entry(path).or_default();
            let left = if is_sound && !stream.is_broken { stream.written - stream.read } else { 0 };
            for start in (0..left).step_by(MAX_LEN) {
                self.read_stream(index, MAX_LEN.min(left - start), model);
            }
        }
        for (path, stream) in model.streams.iter_mut().filter(|(path, _)| path.to == self.id()) {
            stream.is_broken |= self.created.get(&path.from).is_none_or(|&count| count <= path.nth);
        }
        self.flush();
    }

    /// Closes every endpoint, with those that only hold a stream that it never asked for.
    pub fn close_all(&mut self, model: &mut Model) {
        while !self.channels.is_empty() {
            self.close(0, model);
        }
        for address in &model.addresses {
            let ends = (address.worker_id(), self.id());
            let paths = model.windows.keys().filter(|path| (path.from, path.to) == ends);
            paths.for_each(|_| drop(self.worker.connect(address)));
        }
    }

    pub fn holds_nothing(&self) -> bool {
        let dump = self.worker.dump();
        dump.contains(": 0 endpoints") && dump.contains("buffering 0 of")
    }
}

//! The short path through the safe API, and matching as the queues grow.

mod pair;

use criterion::{BenchmarkId, Criterion, criterion_main};
use pair::{Halves, OPERATIONS, Operation, Pair};
use ucp::{Filter, Result};

const DEPTHS: [u64; 5] = [0, 10, 100, 1_000, 10_000];
/// Tags from here on match nothing that is measured.
const FIRST_DECOY: u64 = 2;
/// As MPI's receives from any source do, it ignores a field of the tag.
const ANY_SOURCE: u64 = !(0xff_ffff << 20);

struct Both;

impl Halves for Both {}

fn short_path(criterion: &mut Criterion) -> Result<()> {
    let mut group = criterion.benchmark_group("8 bytes");
    for (name, operation) in OPERATIONS {
        let mut pair = Pair::new()?;
        group.bench_function(name, |bench| bench.iter(|| pair.run(operation, &Both).unwrap()));
    }
    Ok(())
}

/// A message whose receive is the newest, behind others that it does not match.
fn posted_receives(criterion: &mut Criterion) -> Result<()> {
    for (name, mask) in [("behind exact receives", !0), ("behind any-source receives", ANY_SOURCE)]
    {
        let mut group = criterion.benchmark_group(name);
        for depth in DEPTHS {
            let mut pair = Pair::new()?;
            let post = |tag| pair.target.start_recv(Filter::masked(tag, mask), vec![0u8; 8]);
            let _decoys = Vec::from_iter((FIRST_DECOY..FIRST_DECOY + depth).map(post));
            group.bench_function(BenchmarkId::from_parameter(depth), |bench| {
                bench.iter(|| pair.run(Operation::Expected, &Both).unwrap())
            });
        }
    }
    Ok(())
}

/// A receive whose message is the newest, behind others that it does not match.
fn unexpected_messages(criterion: &mut Criterion) -> Result<()> {
    let mut group = criterion.benchmark_group("behind unexpected messages");
    for depth in DEPTHS {
        let mut pair = Pair::new()?;
        for tag in FIRST_DECOY..FIRST_DECOY + depth {
            pair.send(tag)?;
            pair.target.progress();
        }
        group.bench_function(BenchmarkId::from_parameter(depth), |bench| {
            bench.iter(|| pair.run(Operation::Unexpected, &Both).unwrap())
        });
    }
    Ok(())
}

fn all() {
    let mut criterion = Criterion::default().configure_from_args();
    for group in [short_path, posted_receives, unexpected_messages] {
        group(&mut criterion).expect("shared memory works");
    }
}

criterion_main!(all);

//! What the cross-process tests share: children with deadlines, private hosts, and C programs.

mod host;
mod process;
mod program;
mod ranks;
mod role;

pub use host::Host;
pub use process::{Finished, Process, run};
pub use program::Program;
pub use ranks::{Ranks, example};
pub use role::{listen, say};
use std::path::{Path, PathBuf};

/// A path in the source tree.
pub fn in_workspace(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// A path under `dist/`, which `make` fills.
pub fn in_dist(path: &str) -> PathBuf {
    let path = in_workspace("dist").join(path);
    assert!(path.exists(), "{} is missing: run `make`", path.display());
    path
}

/// A count or a volume, divided by `SLOWNESS` where that is set for an emulated machine or
/// network. The sizes of messages are never cut, since they choose the protocol.
pub fn scaled(count: u64) -> u64 {
    count.div_ceil(std::env::var("SLOWNESS").map_or(1, |factor| factor.parse().unwrap()))
}

//! Where a worker's Unix sockets are.
//!
//! The abstract socket needs no file, but is seen only within one network namespace. Containers
//! with networks of their own meet in a directory that they share.

use crate::handshake::socket::Place;
use rustix::net::SocketAddrUnix;
use std::io::ErrorKind::ConnectionRefused;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use ucs::{OsContext, Result, fork::Fd};

const PREFIX: &str = "ferrule-";

fn name(worker: u64) -> String {
    format!("{PREFIX}{worker:016x}")
}

fn in_directory(path: &Path) -> Result<Place> {
    let address = SocketAddrUnix::new(path);
    address.map(Place::Local).context(format_args!("use {} as a socket", path.display()))
}

fn abstract_place(worker: u64) -> Result<Place> {
    let address = SocketAddrUnix::new_abstract_name(name(worker).as_bytes());
    address.map(Place::Local).context("name a socket")
}

/// Where to look for `worker`.
pub fn of(worker: u64, directory: Option<&Path>) -> Result<Vec<Place>> {
    let shared = directory.map(|directory| in_directory(&directory.join(name(worker))));
    std::iter::once(abstract_place(worker)).chain(shared).collect()
}

/// A socket in the shared directory, removed when dropped.
pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

pub fn listen(worker: u64, directory: Option<&Path>) -> Result<(Vec<Fd>, Option<SocketFile>)> {
    let mut listeners = vec![abstract_place(worker)?.listen()?];
    let Some(directory) = directory else { return Ok((listeners, None)) };
    sweep(directory);
    let file = SocketFile(directory.join(name(worker)));
    listeners.push(in_directory(&file.0)?.listen()?);
    Ok((listeners, Some(file)))
}

/// Removes the sockets of killed processes.
fn sweep(directory: &Path) {
    let (Ok(entries), Ok(probe)) = (std::fs::read_dir(directory), UnixDatagram::unbound()) else {
        return;
    };
    for entry in entries.flatten() {
        use std::os::unix::fs::FileTypeExt;
        // A live stream socket answers a datagram probe with "wrong type", even before it listens.
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.file_type().is_ok_and(|kind| kind.is_socket())
            && probe.connect(entry.path()).is_err_and(|error| error.kind() == ConnectionRefused)
        {
            drop(SocketFile(entry.path()));
        }
    }
}

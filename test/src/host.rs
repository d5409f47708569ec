//! A private host: namespaces whose only interface is loopback.

use crate::Process;
use std::{ffi::OsStr, path::Path, process::Command};
use tempfile::TempDir;

const BOOT: &str = "ip link set lo up && mount -t tmpfs shm /dev/shm && echo up && read -r _";

/// Its own network, processes and `/dev/shm`. Dropping it ends all that runs inside.
///
/// Needs `unshare`, `nsenter` and `ip`, and either root or user namespaces.
pub struct Host {
    init: Process,
    directory: TempDir,
}

impl Host {
    /// Makes the namespaces and brings up loopback.
    pub fn boot() -> Self {
        let mut unshare = Command::new("unshare");
        if !is_root() {
            unshare.arg("--map-root-user");
        }
        unshare.args(["--net", "--ipc", "--pid", "--mount-proc", "--kill-child", "sh", "-c", BOOT]);
        let init = Process::spawn(&mut unshare);
        init.wait_for_line("up");
        Self { init, directory: TempDir::new().unwrap() }
    }

    /// A process in this host's network, as `ip link set DEVICE netns ID` takes it.
    pub fn id(&self) -> u32 {
        self.init.id()
    }

    /// The working directory and `TMPDIR` of this host's commands.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// A command that runs `program` on this host, with none of the user's Ferrule or UCX settings.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let join = |option, name| format!("--{option}=/proc/{}/ns/{name}", self.id());
        let mut command = Command::new("nsenter");
        if !is_root() {
            command.arg(join("user", "user")).arg("--preserve-credentials");
        }
        command.args([join("net", "net"), join("ipc", "ipc"), join("mount", "mnt")]);
        command.arg(join("pid", "pid_for_children"));
        command.args(["env", "--chdir"]).arg(self.directory()).arg(program);
        for (name, _) in std::env::vars_os() {
            if ["FERRULE_", "UCX_"].iter().any(|ours| name.to_string_lossy().starts_with(ours)) {
                command.env_remove(name);
            }
        }
        command.env("TMPDIR", self.directory());
        command
    }
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

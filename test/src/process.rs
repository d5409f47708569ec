//! Child processes that cannot outlive or hang their test.

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid,
};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};
use tempfile::NamedTempFile;

/// Long enough for a loaded machine: only a hang reaches it.
const PATIENCE: Duration = Duration::from_secs(120);

/// Runs `command` to its end, and panics with its output unless it succeeds.
#[track_caller]
pub fn run(command: &mut Command) -> Finished {
    Process::spawn(command).wait().succeeded()
}

/// A child in a process group of its own, which is killed on drop.
pub struct Process {
    child: Child,
    reaped: bool,
    command: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
    deadline: Instant,
}

/// How a [`Process`] ended.
pub struct Finished {
    /// Its exit status.
    pub status: ExitStatus,
    /// All that it wrote to standard output.
    pub stdout: String,
    /// All that it wrote to standard error.
    pub stderr: String,
    command: String,
}

impl Process {
    /// Starts `command` and records its output. Its input stays open and silent.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let description = format!("{command:?}");
        let child = command
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {description}: {error}; try `make deps`"));
        let deadline = Instant::now() + PATIENCE;
        Self { child, reaped: false, command: description, stdout, stderr, deadline }
    }

    /// Replaces the default deadline of two minutes.
    pub fn within(mut self, limit: Duration) -> Self {
        self.deadline = Instant::now() + limit;
        self
    }

    /// The child's process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Waits for a whole line of standard output that contains `text`, and returns it.
    #[track_caller]
    pub fn wait_for_line(&self, text: &str) -> String {
        let line = self.poll(|| {
            let exited = self.has_exited();
            let output = read(&self.stdout);
            let mut lines = output.split_inclusive('\n');
            let line = lines.find(|line| line.contains(text) && line.ends_with('\n'));
            (exited || line.is_some()).then(|| line.map(|line| line.trim_end().to_owned()))
        });
        line.flatten().unwrap_or_else(|| panic!("{text:?} was never printed by {self}"))
    }

    /// Whether the child has [said](crate::say) anything about `topic`.
    pub fn has_said(&self, topic: &str) -> bool {
        read(&self.stdout).contains(&format!("{topic}="))
    }

    /// Writes a line to the child's input.
    pub fn tell(&self, line: impl fmt::Display) {
        let mut input = self.child.stdin.as_ref().unwrap();
        input.write_all(format!("{line}\n").as_bytes()).unwrap_or_else(|_| panic!("{self}"));
    }

    /// Signals the child, but not its group.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Stops the child as a debugger would, and waits until it has.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&self.child)), options).unwrap();
    }

    /// Waits for the child to exit.
    #[track_caller]
    pub fn wait(self) -> Finished {
        let exited = self.poll(|| self.has_exited().then_some(()));
        assert!(exited.is_some(), "the deadline passed for {self}");
        self.kill()
    }

    /// Ends the child and its group with SIGKILL.
    pub fn kill(mut self) -> Finished {
        let status = self.reap();
        let (stdout, stderr) = (read(&self.stdout), read(&self.stderr));
        Finished { status, stdout, stderr, command: self.command.clone() }
    }

    fn poll<T>(&self, mut check: impl FnMut() -> Option<T>) -> Option<T> {
        loop {
            let found = check();
            if found.is_some() || Instant::now() > self.deadline {
                return found;
            }
            thread::sleep(Duration::from_millis(5));
        }
    }

    /// Whether it has ended. It stays unreaped, so that its id cannot pass to another process.
    pub fn has_exited(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&self.child)), options).unwrap().is_some()
    }

    fn reap(&mut self) -> ExitStatus {
        if !std::mem::replace(&mut self.reaped, true) {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        }
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let was_awaited = self.reaped;
        self.reap();
        // A test often fails only because its peer did.
        if thread::panicking() && !was_awaited {
            eprintln!("{self}");
        }
    }
}

impl Finished {
    /// Panics with the output unless the exit status is zero.
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert!(self.status.success(), "{self}");
        self
    }
}

fn read(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned()
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (stdout, stderr) = (read(&self.stdout), read(&self.stderr));
        write!(f, "{}\n-- stdout\n{stdout}-- stderr\n{stderr}", self.command)
    }
}

impl fmt::Display for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { status, stdout, stderr, command } = self;
        write!(f, "{status} from {command}\n-- stdout\n{stdout}-- stderr\n{stderr}")
    }
}

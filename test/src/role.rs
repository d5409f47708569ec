//! Running one function of a test in a process of its own.
//!
//! The test's executable is started again, and runs the function in place of `main`. So it has one
//! thread and the signal dispositions of a C program.

use crate::Process;
use rustix::process::{Signal, set_parent_process_death_signal};
use std::fmt::Display;
use std::process::Command;

/// Holds the function's distance from [`play`], which is the same in every run of the executable.
const ROLE: &str = "TEST_ROLE";

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = play;

extern "C" fn play() {
    let Ok(distance) = std::env::var(ROLE) else { return };
    // A test that is itself killed cannot end its children.
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    let address = (play as *const ()).wrapping_byte_add(distance.parse().unwrap());
    // SAFETY: `Process::play` measured it from a function of this type.
    let role = unsafe { std::mem::transmute::<*const (), fn()>(address) };
    std::process::exit(std::panic::catch_unwind(role).is_err().into());
}

impl Process {
    /// Runs `role` in a child. `command` must start [this executable](std::env::current_exe).
    #[track_caller]
    pub fn play(command: &mut Command, role: fn()) -> Self {
        let distance = (role as *const ()).addr().wrapping_sub((play as *const ()).addr());
        Self::spawn(command.env(ROLE, distance.to_string()))
    }

    /// Waits for what the child [says](say) about `topic`.
    #[track_caller]
    pub fn hear(&self, topic: &str) -> String {
        let line = self.wait_for_line(&format!("{topic}="));
        line.split_once('=').unwrap().1.to_owned()
    }
}

/// For a child: gives its parent something to [hear](Process::hear).
pub fn say(topic: &str, value: impl Display) {
    println!("{topic}={value}");
}

/// For a child: waits for the next line that its parent [tells](Process::tell) it.
pub fn listen() -> String {
    std::io::stdin().lines().next().expect("the parent has gone").unwrap()
}

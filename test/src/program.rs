//! C programs, compiled for one test.

use crate::run;
use std::{ffi::OsStr, path::PathBuf, process::Command};
use tempfile::TempDir;

/// An executable that is deleted on drop. Pass a reference to it as a command or an argument.
pub struct Program {
    path: PathBuf,
    _directory: TempDir,
}

impl Program {
    /// Runs `compiler`, which already names its sources and libraries. Any warning fails.
    #[track_caller]
    pub fn compile(compiler: &mut Command) -> Self {
        let directory = TempDir::new().unwrap();
        let path = directory.path().join("program");
        run(compiler
            .args(["-O1", "-g", "-pthread", "-Wall", "-Wextra", "-Werror", "-o"])
            .arg(&path));
        Self { path, _directory: directory }
    }
}

impl AsRef<OsStr> for Program {
    fn as_ref(&self) -> &OsStr {
        self.path.as_ref()
    }
}

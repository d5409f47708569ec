//! Having a launcher pass the libraries and the settings on to its ranks.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::{ffi::OsStrExt, fs::MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use ucs::log;

/// Open MPI's other way to name variables, beside which version 4 refuses `-x`.
const LIST: &str = "mca_base_env_list";
const DELIMITER: &str = "mca_base_env_list_delimiter";
/// Commands that run the rest of their line.
const WRAPPERS: [&str; 15] = [
    "chrt", "env", "flock", "ionice", "nice", "nohup", "numactl", "perf", "prlimit", "salloc",
    "setsid", "stdbuf", "taskset", "time", "timeout",
];

/// Adds Ferrule's libraries to a list of the user's.
type Preload<'a> = &'a dyn Fn(&OsStr) -> OsString;

/// The command for a line of `words`, of which there is at least one.
pub fn command(mut words: Vec<OsString>, preload: Preload<'_>) -> Command {
    let program = find_program(&words);
    keep_libraries(&mut words, program, preload);
    let delimiter = match parameter(&words[program..], DELIMITER) {
        Some(at) => words[program + at].as_bytes().first().copied(),
        None => variable(DELIMITER).and_then(|it| it.as_bytes().first().copied()),
    };
    let extend = |list: &OsStr| extend_list(list, delimiter.unwrap_or(b';'), preload);
    let list = variable(LIST).map(|list| (format!("OMPI_MCA_{LIST}"), extend(&list)));
    if is_open_mpi(&words[program]) {
        let mut arguments = words.split_off(program + 1);
        match parameter(&arguments, LIST) {
            Some(at) => arguments[at] = extend(&arguments[at]),
            None if list.is_none() => arguments = with_exports(&arguments),
            None => {}
        }
        words.extend(arguments);
    } else if let Some(launcher) = words[program..].iter().find(|word| is_open_mpi(word)) {
        let (outer, launcher) = (words[program].display(), launcher.display());
        log!(
            Warn,
            "if {outer} starts {launcher}, ranks on other hosts run on UCX; put `ferrule run` after {launcher}"
        );
    }
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).envs(list);
    command
}

/// Adds them wherever the line gives `LD_PRELOAD` another value.
fn keep_libraries(words: &mut [OsString], program: usize, preload: Preload<'_>) {
    for at in 1..words.len() {
        let follows = |back: usize, options: &[&str]| {
            at >= back && options.iter().any(|option| words[at - back] == *option)
        };
        let command = words[..at].iter().rfind(|word| !word.as_bytes().contains(&b'='));
        if at < program
            || command.is_some_and(|it| is_named(it, "env"))
            || follows(1, &["-x", "-env", "-genv"])
        {
            words[at] = with_libraries(&words[at], preload);
        } else if follows(2, &["-env", "-genv"]) && follows(1, &["LD_PRELOAD"]) {
            words[at] = preload(&words[at]);
        }
    }
}

fn with_libraries(word: &OsStr, preload: Preload<'_>) -> OsString {
    let assign = |theirs| ["LD_PRELOAD".into(), preload(theirs)].join(OsStr::new("="));
    preloaded_by(word).map_or_else(|| word.into(), assign)
}

/// Each program of `mpirun a : b` has options of its own.
fn with_exports(arguments: &[OsString]) -> Vec<OsString> {
    let mut line = Vec::new();
    for part in arguments.split_inclusive(|argument| argument == ":") {
        if part != [":"] {
            let theirs = part.windows(2).filter(|pair| pair[0] == "-x").map(|pair| &pair[1]);
            line.extend(exports(theirs).flat_map(|name| ["-x".into(), name]));
        }
        line.extend_from_slice(part);
    }
    line
}

fn extend_list(list: &OsStr, delimiter: u8, preload: Preload<'_>) -> OsString {
    let items = list.as_bytes().split(|&byte| byte == delimiter).filter(|item| !item.is_empty());
    let theirs = Vec::from_iter(items.map(|item| with_libraries(OsStr::from_bytes(item), preload)));
    let ours = Vec::from_iter(exports(theirs.iter()));
    [theirs, ours].concat().join(OsStr::from_bytes(&[delimiter]))
}

/// The variables that must be passed on beside `theirs`.
fn exports<'a>(mut theirs: impl Iterator<Item = &'a OsString>) -> impl Iterator<Item = OsString> {
    let preload = (!theirs.any(|it| preloaded_by(it).is_some())).then(|| "LD_PRELOAD".into());
    let names = env::vars_os().map(|(name, _)| name);
    names.filter(|name| name.as_bytes().starts_with(b"FERRULE_")).chain(preload)
}

fn preloaded_by(word: &OsStr) -> Option<&OsStr> {
    word.as_bytes().strip_prefix(b"LD_PRELOAD=").map(OsStr::from_bytes)
}

/// Where the value of one of Open MPI's parameters stands.
fn parameter(words: &[OsString], name: &str) -> Option<usize> {
    let sets_it = |it: &[OsString]| it[0].as_bytes().ends_with(b"mca") && it[1] == name;
    words.windows(3).position(sets_it).map(|at| at + 2)
}

fn variable(parameter: &str) -> Option<OsString> {
    env::var_os(format!("OMPI_MCA_{parameter}"))
}

/// Where the program stands, behind any wrappers and their options.
fn find_program(words: &[OsString]) -> usize {
    let is_wrapper = |word: &OsString| WRAPPERS.iter().any(|wrapper| is_named(word, wrapper));
    // The `test` of `salloc -p test` is no program, nor is the `stat` of `perf stat`.
    let may_be_value = |at: usize| {
        let before = words[at - 1].as_bytes();
        let takes_one = matches!(before, [b'-', b'A'..=b'z'] | [b'-', b'-', _, ..])
            || is_named(&words[at - 1], "perf");
        takes_one && !before.contains(&b'=') && !words[at].as_bytes().contains(&b'/')
    };
    let is_program = |&at: &usize| match may_be_value(at) {
        true => is_open_mpi(&words[at]),
        false => !is_wrapper(&words[at]) && executable(&words[at]).is_some(),
    };
    (1..words.len()).find(is_program).filter(|_| is_wrapper(&words[0])).unwrap_or(0)
}

fn is_named(program: &OsStr, name: &str) -> bool {
    Path::new(program).ends_with(name)
}

fn executable(word: &OsStr) -> Option<PathBuf> {
    let runs =
        |file: &PathBuf| file.metadata().is_ok_and(|it| it.is_file() && it.mode() & 0o111 != 0);
    match word.as_bytes().contains(&b'/') {
        true => Some(word.into()).filter(runs),
        false => env::split_paths(&env::var_os("PATH")?).map(|each| each.join(word)).find(runs),
    }
}

/// Its launcher passes to other hosts only the variables that it is told to.
fn is_open_mpi(program: &OsStr) -> bool {
    executable(program).and_then(|file| file.canonicalize().ok()).is_some_and(|file| {
        let is_mpirun = file.ends_with("mpirun") || file.ends_with("mpirun.openmpi");
        file.ends_with("orterun") || is_mpirun && file.with_file_name("ompi_info").exists()
    })
}

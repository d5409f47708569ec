//! The C ABI in `dist/`: its header against UCX's, and its behaviour as C programs see it.

mod header;
mod layouts;

use ferrule_test::{Host, Program, in_dist, in_workspace, run};
use std::{fs, path::Path, process::Command};

/// What was added to UCX after Debian's 1.13, or had another value there.
const NEWER_THAN_DEBIANS: &str = "
    UCP_API_MINOR";

#[test]
fn every_size_offset_constant_and_prototype_is_that_of_debians_ucx() {
    layouts::compare_with(Path::new("/usr/include"), NEWER_THAN_DEBIANS);
}

/// Builds `source` as the documentation says to, with pkg-config.
fn compile(source: &str, flags: &[&str]) -> Program {
    let package =
        run(Command::new("pkg-config").args(flags).arg(in_dist("lib/pkgconfig/ferrule.pc")));
    let source = in_workspace("test/tests/abi").join(source).with_extension("c");
    Program::compile(Command::new("cc").arg(source).args(package.stdout.split_whitespace()))
}

fn passes_on_each_transport_and_under_valgrind(source: &str) {
    let (host, program) = (Host::boot(), compile(source, &["--cflags", "--libs"]));
    for transport in ["shm", "tcp"] {
        run(host.command(&program).env("UCX_TLS", transport).env("UCX_NET_DEVICES", "lo"));
    }
    let mut valgrind = host.command("valgrind");
    valgrind.args(["-q", "--error-exitcode=9", "--fair-sched=yes", "--leak-check=full"]);
    valgrind.args(["--errors-for-leak-kinds=definite", "--show-leak-kinds=definite"]);
    run(valgrind.arg(&program).env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", "lo"));
}

macro_rules! programs {
    ($($source:ident)+) => {$(
        #[test]
        fn $source() {
            passes_on_each_transport_and_under_valgrind(stringify!($source));
        }
    )+};
}

programs! { tags requests datatypes memory active_messages streams threads process queries }

#[test]
fn the_library_can_be_unloaded_while_in_use() {
    let (host, program) = (Host::boot(), compile("unload", &["--cflags"]));
    run(host
        .command(&program)
        .arg(in_dist("lib/ferrule/libucp.so.0"))
        .env("UCX_NET_DEVICES", "lo"));
}

#[test]
fn the_programs_call_all_114_functions() {
    let files = fs::read_dir(in_workspace("test/tests/abi")).unwrap();
    let sources: String =
        files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    let mut functions = layouts::exported();
    functions.retain(|name| name.starts_with("ucp_"));
    assert_eq!(functions.len(), 114);
    functions.retain(|name| !layouts::words(&sources).any(|word| word == name));
    assert!(functions.is_empty(), "no program calls {functions:?}");
}

#[test]
fn the_documentation_lists_every_other_export() {
    let page = fs::read_to_string(in_workspace("docs/compatibility.md")).unwrap();
    let mut symbols = layouts::exported();
    symbols.retain(|name| !name.starts_with("ucp_"));
    symbols.retain(|name| !layouts::words(&page).any(|word| word == name));
    assert!(symbols.is_empty(), "docs/compatibility.md does not list {symbols:?}");
}

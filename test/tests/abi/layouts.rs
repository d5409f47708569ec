//! Compiles the same probes against Ferrule's header and against UCX's.

use ferrule_test::{Program, in_dist, in_workspace, run};
use std::{collections::BTreeSet, fs, path::Path, process::Command};

/// UCX leaves these unions unnamed.
const OUR_NAMES: &str = "ucp_request_callback_t ucp_request_recv_info_t";
const INCLUDES: &str = "#include <stddef.h>\n#include <ucp/api/ucp.h>\n";

/// Compares with the headers under `ucx`, leaving out the names in `absent`.
/// A `type.field` there also leaves out the size of the type.
pub fn compare_with(ucx: &Path, absent: &str) {
    let absent: Vec<_> = absent.split_whitespace().chain(OUR_NAMES.split(' ')).collect();
    let probes = probes(&absent);
    assert!(probes.len() > 500, "only {} probes were found", probes.len());
    let print = |probe| format!("printf(\"{probe} = %lld\\n\", (long long){probe});\n");
    let prints: String = probes.iter().map(print).collect();
    let main = format!("int main(void) {{\n{prints}}}\n");

    let ours = output_of(&format!("{INCLUDES}{main}"), &in_dist("include/ferrule"));
    // Declaring a function again with other types does not compile.
    let theirs = output_of(&format!("{INCLUDES}{}{main}", prototypes(&absent)), ucx);
    let differences: Vec<_> = ours.lines().zip(theirs.lines()).filter(|(a, b)| a != b).collect();
    assert!(differences.is_empty(), "Ferrule and UCX differ: {differences:#?}");

    let header = run(Command::new("cc")
        .args(["-E", "-P", "-isystem"])
        .args([ucx, &ucx.join("ucp/api/ucp.h")]));
    let called =
        header.stdout.split('(').filter_map(|before| before.rsplit([' ', '*', '\n']).next());
    let is_function = |name: &&str| name.starts_with("ucp_") && !name.ends_with(')');
    let (functions, exported) = (called.filter(is_function), exported());
    let missing: Vec<_> =
        functions.filter(|&name| name != "ucp_init" && !exported.contains(name)).collect();
    assert!(missing.is_empty(), "libucp does not export {missing:?}");
}

/// The symbols that libucp defines.
pub fn exported() -> BTreeSet<String> {
    let mut nm = Command::new("nm");
    nm.args(["--dynamic", "--defined-only", "-j"]).arg(in_dist("lib/ferrule/libucp.so.0"));
    run(&mut nm).stdout.lines().map(String::from).collect()
}

/// The identifiers in `text`.
pub fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// A C expression for each constant, type and field that the Rust source defines.
fn probes(absent: &[&str]) -> Vec<String> {
    let read = |file| fs::read_to_string(in_workspace("ucp/capi/src/abi").join(file)).unwrap();
    let source = ["constants.rs", "callbacks.rs", "structs.rs"].map(read).concat();
    let (mut probes, mut owner) = (Vec::new(), "");
    for item in source.lines().filter_map(|line| line.trim().strip_prefix("pub ")) {
        let mut words = words(item);
        match (words.next().unwrap(), words.next().unwrap()) {
            ("const", name) if absent.contains(&name) => {}
            ("const", name) => probes.push(name.to_owned()),
            ("type" | "struct" | "union", name) => {
                owner = name;
                if !absent.iter().any(|missing| missing.split('.').next() == Some(name)) {
                    probes.extend([format!("sizeof({name})"), format!("_Alignof({name})")]);
                }
            }
            (field, _)
                if absent.contains(&owner) || absent.contains(&&*format!("{owner}.{field}")) => {}
            (field, _) => {
                probes.push(format!("offsetof({owner}, {field})"));
                probes.push(format!("sizeof((({owner} *)0)->{field})"));
            }
        }
    }
    probes
}

fn prototypes(absent: &[&str]) -> String {
    let header = fs::read_to_string(in_dist("include/ferrule/ucp/api/ucp.h")).unwrap();
    let (_, functions) = header.split_once("extern \"C\" {").unwrap();
    let code: String =
        functions.lines().filter(|line| !line.starts_with(['/', '#', '}'])).collect();
    let present = |prototype: &&str| !words(prototype).any(|word| absent.contains(&word));
    code.split_inclusive(';').filter(present).map(|prototype| format!("{prototype}\n")).collect()
}

fn output_of(source: &str, headers: &Path) -> String {
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    fs::write(&file, source).unwrap();
    let program =
        Program::compile(Command::new("cc").arg("-isystem").arg(headers).arg(file.path()));
    run(&mut Command::new(&program)).stdout
}

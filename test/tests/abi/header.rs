//! The C header is committed, so that `make` does not have to build its generator.

use ferrule_test::in_workspace;
use std::{ffi::OsStr, fs};

#[test]
fn the_header_is_what_the_source_generates() {
    let capi = in_workspace("ucp/capi");
    let config = cbindgen::Config::from_file(capi.join("cbindgen.toml")).unwrap();
    let folders = ["src/abi", "src/tag", "src"];
    let files = folders.iter().flat_map(|folder| fs::read_dir(capi.join(folder)).unwrap());
    let mut sources: Vec<_> = files.map(|file| file.unwrap().path()).collect();
    // Roots would bring in the companion libraries, and the configuration declares the handles.
    let left_out = ["lib.rs", "mod.rs", "handle.rs"].map(OsStr::new);
    sources.retain(|path| path.is_file() && !left_out.contains(&path.file_name().unwrap()));
    sources.sort();

    let builder = cbindgen::Builder::new().with_config(config);
    let bindings = sources.iter().fold(builder, |builder, path| builder.with_src(path));
    let changed = bindings.generate().unwrap().write_to_file(capi.join("include/ucp.h"));
    assert!(!changed, "ucp/capi/include/ucp.h was stale and has been rewritten: commit it");
}

//! Generates the bindings of the optional transports from the system's headers.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "efa")]
    libfabric();
}

/// Types and constants alone: the library is loaded at run time, and never linked.
#[cfg(feature = "efa")]
fn libfabric() {
    let headers = ["fabric", "fi_cm", "fi_domain", "fi_endpoint", "fi_errno", "fi_rma"];
    let includes = headers.map(|name| format!("#include <rdma/{name}.h>\n")).concat();
    let out = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    bindgen::builder()
        .header_contents("libfabric.h", &includes)
        .allowlist_type("fid?_.*")
        .allowlist_var("FI_.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .formatter(bindgen::Formatter::None)
        .generate()
        .expect("the `efa` feature needs libfabric's headers (Debian: libfabric-dev)")
        .write_to_file(out.join("libfabric.rs"))
        .expect("OUT_DIR is writable");
}

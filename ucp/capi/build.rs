//! Gives the library the soname that programs built for UCX ask for.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucp.so.0");
    // The async thread and the fork handlers run our code after a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}

//! The C ABI in `dist/`: its header against UCX's, and its behaviour as C programs see it.

mod header;
mod layouts;

use ferrule_test::{Host, Program, in_dist, in_workspace, run};
use std::{fs, path::Path, process::Command};

/// What was added to UCX after Debian's 1.13, or had another value there.
const NEWER_THAN_DEBIANS: &str = "
    UCP_API_MINOR UCS_MEMORY_TYPE_RDMA UCS_MEMORY_TYPE_ZE_HOST UCS_MEMORY_TYPE_ZE_DEVICE
    UCS_MEMORY_TYPE_ZE_MANAGED UCS_MEMORY_TYPE_GAUDI UCS_MEMORY_TYPE_LAST UCS_MEMORY_TYPE_UNKNOWN
    UCP_PARAM_FIELD_NODE_LOCAL_ID UCP_FEATURE_EXPORTED_MEMH UCP_FEATURE_DEVICE
    UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE UCP_ERR_HANDLING_MODE_FAILOVER UCP_EP_ATTR_FIELD_TRANSPORTS
    UCP_EP_ATTR_FIELD_USER_DATA UCP_DATATYPE_SGL UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE
    UCP_DATATYPE_ATTR_FIELD_BUFFER UCP_DATATYPE_ATTR_FIELD_COUNT UCP_OP_ATTR_FIELD_REMOTE_DATATYPE
    UCP_OP_ATTR_FIELD_REMOTE UCP_OP_ATTR_FIELD_REMOTE_COUNT
    UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER UCP_MEM_MAP_SYMMETRIC_RKEY UCP_MEM_MAP_LOCK
    UCP_MEMH_PACK_PARAM_FIELD_FLAGS UCP_MEMH_PACK_FLAG_EXPORT UCP_AM_SEND_FLAG_COPY_HEADER
    ucp_transport_entry_t ucp_transports_t ucp_datatype_attr_t ucp_memh_pack_params_t
    ucp_memh_buffer_release_params_t ucp_rkey_compare_params_t ucp_params_t.node_local_id
    ucp_context_attr_t.device_counter_size ucp_ep_attr_t.transports ucp_ep_attr_t.user_data
    ucp_mem_map_params_t.exported_memh_buffer ucp_request_param_t.remote_datatype
    ucp_request_param_t.remote ucp_request_param_t.remote_count";

#[test]
fn every_size_offset_constant_and_prototype_is_that_of_debians_ucx() {
    layouts::compare_with(Path::new("/usr/include"), NEWER_THAN_DEBIANS);
}

/// Builds `source` as the documentation says to, with pkg-config.
fn compile(source: &str, flags: &[&str]) -> Program {
    let package =
        run(Command::new("pkg-config").args(flags).arg(in_dist("lib/pkgconfig/ferrule.pc")));
    let source = in_workspace("test/tests/abi").join(source).with_extension("c");
    Program::compile(
        Command::new("cc").arg(source).args(package.stdout.split_whitespace()).arg("-lm"),
    )
}

fn passes_on_each_transport_and_under_valgrind(source: &str) {
    let (host, program) = (Host::boot(), compile(source, &["--cflags", "--libs"]));
    for transport in ["shm", "tcp"] {
        run(host.command(&program).env("UCX_TLS", transport).env("UCX_NET_DEVICES", "lo"));
        let mut valgrind = host.command("valgrind");
        valgrind.args(["-q", "--error-exitcode=9", "--fair-sched=yes", "--leak-check=full"]);
        valgrind.args(["--errors-for-leak-kinds=definite", "--show-leak-kinds=definite"]);
        if transport == "shm" {
            // It cannot see the bytes that a peer copies in with `process_vm_writev`.
            valgrind.arg("--undef-value-errors=no");
        }
        run(valgrind.arg(&program).env("UCX_TLS", transport).env("UCX_NET_DEVICES", "lo"));
    }
}

macro_rules! programs {
    ($($source:ident)+) => {$(
        #[test]
        fn $source() {
            passes_on_each_transport_and_under_valgrind(stringify!($source));
        }
    )+};
}

programs! { tags requests datatypes memory active_messages streams endings threads overlaps absences process queries }

/// Valgrind would take these for faults.
#[test]
fn a_program_may_have_odd_habits() {
    let (host, program) = (Host::boot(), compile("habits", &["--cflags", "--libs"]));
    for transport in ["shm", "tcp"] {
        run(host.command(&program).env("UCX_TLS", transport).env("UCX_NET_DEVICES", "lo"));
    }
}

#[test]
fn the_library_can_be_unloaded_while_in_use() {
    let (host, program) = (Host::boot(), compile("unload", &["--cflags"]));
    run(host
        .command(&program)
        .arg(in_dist("lib/ferrule/libucp.so.0"))
        .env("UCX_NET_DEVICES", "lo"));
}

fn is_in_header(symbol: &str) -> bool {
    symbol.starts_with("ucp_") && !symbol.starts_with("ucp_device_")
}

#[test]
fn the_programs_call_all_114_functions() {
    let files = fs::read_dir(in_workspace("test/tests/abi")).unwrap();
    let sources: String =
        files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    let mut functions = layouts::exported();
    functions.retain(|name| is_in_header(name));
    assert_eq!(functions.len(), 114);
    functions.retain(|name| !layouts::words(&sources).any(|word| word == name));
    assert!(functions.is_empty(), "no program calls {functions:?}");
}

#[test]
fn the_documentation_lists_every_other_export() {
    let page = fs::read_to_string(in_workspace("docs/compatibility.md")).unwrap();
    let mut symbols = layouts::exported();
    symbols.retain(|name| !is_in_header(name));
    symbols.retain(|name| !layouts::words(&page).any(|word| word == name));
    assert!(symbols.is_empty(), "docs/compatibility.md does not list {symbols:?}");
}

/// Preloading would force any other on the program, which may have brought its own version.
#[test]
fn the_library_depends_only_on_the_c_runtime() {
    let mut readelf = Command::new("readelf");
    let section = run(readelf.arg("--dynamic").arg(in_dist("lib/ferrule/libucp.so.0"))).stdout;
    let runtime = ["[libc.", "[libm.", "[libdl.", "[libpthread.", "[librt.", "[libgcc_s.", "[ld-"];
    let mut needed: Vec<_> = section.lines().filter(|line| line.contains("(NEEDED)")).collect();
    assert!(!needed.is_empty(), "{section}");
    needed.retain(|line| !runtime.iter().any(|name| line.contains(name)));
    assert!(needed.is_empty(), "no `stand_ins!` has some function of {needed:?}");
}

//! Each way to install Ferrule, tried away from the checkout. `make check-install` runs this.

mod with_cargo;

use ferrule_test::{Host, Program, in_workspace, run};
use std::{fs, path::Path, process::Command};
use tempfile::TempDir;

/// The command, the libraries, the header and the pkg-config file work together under `prefix`.
fn assert_usable(prefix: &Path) {
    let (host, libraries) = (Host::boot(), prefix.join("lib/ferrule"));
    let mut pkg_config = Command::new("pkg-config");
    pkg_config.env("PKG_CONFIG_LIBDIR", prefix.join("lib/pkgconfig"));
    let flags = run(pkg_config.args(["--cflags", "--libs", "ferrule"])).stdout;
    let source = prefix.join("share/doc/ferrule/examples/hello.c");
    let cc = || {
        let mut cc = Command::new("cc");
        cc.arg(&source).args(flags.split_whitespace());
        cc
    };
    let hello = Program::compile(&mut cc());
    assert_eq!(run(&mut host.command(&hello)).stdout, "Hello from Ferrule\n");

    // The machine may have UCX too, which neither the compiler nor the loader may have used.
    let elsewhere = TempDir::new().unwrap();
    fs::copy(libraries.join("libucp.so.0"), elsewhere.path().join("libucp.so.0")).unwrap();
    let loaded = run(Command::new("ldd").env("LD_LIBRARY_PATH", elsewhere.path()).arg(&hello));
    let used = run(cc().arg("-M")).stdout + &loaded.stdout;
    let is_ucx_name = |path: &&str| ["/ucp/", "/ucs/", "/libuc"].iter().any(|it| path.contains(it));
    let paths: Vec<_> = used.split_whitespace().filter(is_ucx_name).collect();
    assert!(paths.len() >= 2 && paths.iter().all(|it| Path::new(it).starts_with(prefix)), "{used}");

    for binary in [prefix.join("bin/ferrule"), libraries.join("libucp.so.0")] {
        let needed = run(Command::new("ldd").arg(binary)).stdout;
        assert!(!["verbs", "hwloc", "fabric"].iter().any(|it| needed.contains(it)), "{needed}");
    }

    let notices = fs::read_to_string(prefix.join("share/doc/ferrule/NOTICES")).unwrap();
    let mio = notices.split("\n==== ").find(|notice| notice.starts_with("mio"));
    assert!(mio.unwrap().contains("Copyright") && !notices.contains("ferrule"));

    let mut ferrule = host.command(prefix.join("bin/ferrule"));
    let maps = run(ferrule.args(["run", "cat", "/proc/self/maps"])).stdout;
    for name in ["libucp.so.0", "libucs.so.0", "libuct.so.0", "libucm.so.0"] {
        assert!(maps.contains(libraries.join(name).to_str().unwrap()), "no {name} in {maps}");
    }
}

fn make(arguments: &[&str]) {
    let privately = ["-c", r#"umask 077 && exec make "$@""#, "sh"];
    run(Command::new("sh").current_dir(in_workspace("")).args(privately).args(arguments));
}

fn files_under(root: &Path) -> Vec<String> {
    let found = run(Command::new("find").arg(root).args(["!", "-type", "d", "-printf", "%P\n"]));
    found.stdout.lines().map(String::from).collect()
}

#[test]
fn make_install_fills_a_prefix_and_uninstall_empties_it() {
    let scratch = TempDir::new().unwrap();
    let prefix = format!("PREFIX={}", scratch.path().display());
    // The second one is an upgrade.
    (0..2).for_each(|_| make(&["install", &prefix]));
    assert_usable(scratch.path());
    let private = ["-mindepth", "1", "!", "-perm", "-o+r"];
    assert_eq!(run(Command::new("find").arg(scratch.path()).args(private)).stdout, "");

    fs::write(scratch.path().join("bin/other"), "").unwrap();
    make(&["uninstall", &prefix]);
    assert_eq!(files_under(scratch.path()), ["bin/other"]);
}

#[test]
fn a_folder_of_the_prefix_may_be_a_link() {
    let scratch = TempDir::new().unwrap();
    fs::create_dir(scratch.path().join("lib64")).unwrap();
    std::os::unix::fs::symlink("lib64", scratch.path().join("lib")).unwrap();
    make(&["install", &format!("PREFIX={}", scratch.path().display())]);
    assert!(files_under(scratch.path()).contains(&"lib64/ferrule/libucp.so.0".into()));
}

#[test]
fn what_is_staged_under_destdir_works_wherever_it_is_moved() {
    let scratch = TempDir::new().unwrap();
    let (stage, moved) = (scratch.path().join("a stage"), scratch.path().join("moved"));
    make(&["install", &format!("DESTDIR={}", stage.display()), "PREFIX=/opt/ferrule"]);
    fs::rename(stage.join("opt/ferrule"), &moved).unwrap();
    assert!(files_under(&stage).is_empty());
    assert_usable(&moved);
}

#[test]
fn the_debian_package_works_and_shadows_nothing_of_ucx() {
    let package = std::env::var_os("PACKAGE").expect("run this through `make check-install`");
    let root = TempDir::new().unwrap();
    run(Command::new("dpkg-deb").arg("--extract").arg(&package).arg(root.path()));
    assert_usable(&root.path().join("usr"));
    for file in files_under(root.path()) {
        assert!(file.starts_with("usr/") && file.contains("/ferrule"), "{file} is not our own");
    }
    let needs = run(Command::new("dpkg-deb").arg("--field").arg(&package).arg("Depends")).stdout;
    assert!(needs.contains("libc6") && !needs.contains("ucx"), "{needs}");
}

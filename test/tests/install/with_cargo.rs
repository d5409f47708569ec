//! Cargo's ways, from a git repository that holds a copy of the working tree.

use ferrule_test::{Finished, Host, Process, in_workspace, run};
use std::path::{Path, PathBuf};
use std::{fs, process::Command, sync::LazyLock, time::Duration};
use tempfile::TempDir;

fn cache(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("install").join(name)
}

fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    let named = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    named.map(|entry| entry.path()).collect()
}

/// Cargo takes a packaged crate never to change, and would use what it has unpacked and built of
/// an older tree. It unpacks into a local registry's folder, whose name has no host.
fn forget_earlier_builds() {
    let usual = || std::env::home_dir().unwrap().join(".cargo");
    let home = std::env::var_os("CARGO_HOME").map_or_else(usual, PathBuf::from);
    let mut folders = entries(&home.join("registry/src"), "-");
    folders.push(cache("target/debug/.fingerprint"));
    for stale in folders.iter().flat_map(|folder| entries(folder, "ferrule")) {
        fs::remove_dir_all(stale).unwrap();
    }
}

/// The same tree gives the same commit at the same URL, so Cargo keeps no new checkout.
static REPOSITORY: LazyLock<PathBuf> = LazyLock::new(|| {
    forget_earlier_builds();
    let repository = cache("repository");
    let _ = fs::remove_dir_all(&repository);
    fs::create_dir_all(&repository).unwrap();
    let git = |tree: &Path, arguments: &[&str]| {
        let mut git = Command::new("git");
        git.env("GIT_DIR", repository.join(".git")).env("GIT_WORK_TREE", tree).current_dir(tree);
        git.env("GIT_CONFIG_GLOBAL", "/dev/null").env_remove("GIT_INDEX_FILE");
        git.envs(["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"].map(|name| (name, "@0 +0000")));
        run(git.args(["-c", "user.name=test", "-c", "user.email=test@localhost"]).args(arguments));
    };
    git(&repository, &["init"]);
    git(&in_workspace(""), &["add", "--all"]);
    git(&repository, &["commit", "--message", "The working tree"]);
    git(&repository, &["reset", "--hard"]);
    repository
});

fn url() -> String {
    format!("file://{}", REPOSITORY.display())
}

/// The tests share unoptimised builds of the dependencies.
fn cargo(directory: &Path, arguments: &[&str]) -> Finished {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.env("CARGO_TARGET_DIR", cache("target")).env("CARGO_PROFILE_DEV_DEBUG", "0");
    cargo.env("CARGO_INCREMENTAL", "0").current_dir(directory).args(arguments);
    Process::spawn(&mut cargo).within(Duration::from_secs(900)).wait().succeeded()
}

#[test]
fn cargo_install_gives_a_working_command() {
    let (host, root) = (Host::boot(), TempDir::new().unwrap());
    cargo(root.path(), &["install", "--git", &url(), "ferrule", "--locked", "--debug", "--root=."]);
    let ferrule = || host.command(root.path().join("bin/ferrule"));
    for arguments in [&["info"][..], &["perftest"]] {
        let finished = run(ferrule().args(arguments));
        assert!(finished.stdout.contains("shm"), "{finished}");
    }
    // Cargo installs no libraries, and the command must say what to do about that.
    let refused = Process::spawn(ferrule().args(["run", "true"])).wait();
    assert!(!refused.status.success() && refused.stderr.contains("`make`"), "{refused}");
}

#[test]
fn a_new_project_runs_the_example_in_the_readme() {
    let readme = fs::read_to_string(in_workspace("README.md")).unwrap();
    let example = readme.split("```rust\n").nth(1).and_then(|rest| rest.split("```").next());
    let scratch = TempDir::new().unwrap();
    let project = scratch.path().join("newcomer");
    cargo(scratch.path(), &["new", "--vcs", "none", "newcomer"]);
    // The versions that are tested, whatever has been released since.
    fs::copy(in_workspace("Cargo.lock"), project.join("Cargo.lock")).unwrap();
    cargo(&project, &["add", "--git", &url(), "ferrule-ucp"]);
    fs::write(project.join("src/main.rs"), example.expect("the README has no example")).unwrap();
    cargo(&project, &["build"]);
    run(&mut Host::boot().command(cache("target/debug/newcomer")));
}

#[test]
#[ignore = "`make check-long` runs it"]
fn every_crate_builds_from_its_package() {
    let finished = cargo(&REPOSITORY, &["package", "--workspace", "--locked"]);
    for name in ["ferrule-ucs", "ferrule-uct", "ferrule-ucp", "ferrule-capi", "ferrule"] {
        assert!(finished.stderr.contains(&format!("Verifying {name} v")), "{finished}");
    }
}

//! `ferrule run`, installed in a scratch prefix with empty stand-ins for the libraries.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{fs, str};
use tempfile::TempDir;

struct Prefix(TempDir);

impl Prefix {
    fn new() -> Self {
        let prefix = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        fs::create_dir_all(prefix.path("lib/ferrule")).unwrap();
        fs::create_dir(prefix.path("bin")).unwrap();
        fs::hard_link(env!("CARGO_BIN_EXE_ferrule"), prefix.path("bin/ferrule")).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-x", "c", "/dev/null", "-o"]).arg(prefix.path("empty.so"));
        assert!(cc.status().unwrap().success());
        for library in prefix.libraries() {
            symlink(prefix.path("empty.so"), library).unwrap();
        }
        prefix
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn libraries(&self) -> [String; 4] {
        let path = |x| self.path(&format!("lib/ferrule/libuc{x}.so.0")).display().to_string();
        ["p", "s", "t", "m"].map(path)
    }

    fn run(&self, variables: &[(&str, &Path)], arguments: &[&str]) -> Output {
        let mut command = Command::new(self.path("bin/ferrule"));
        command.env_clear().env("PATH", "/usr/bin:/bin").envs(variables.iter().copied());
        command.arg("run").args(arguments).output().unwrap()
    }
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap().trim()
}

#[test]
fn only_the_default_limit_on_descriptors_is_raised() {
    let prefix = Prefix::new();
    for (soft, expected) in [(1024, "2000"), (500, "500")] {
        let script = format!(r#"ulimit -n 2000; ulimit -Sn {soft}; "$0" run sh -c "ulimit -n""#);
        let shell =
            Command::new("sh").args(["-c", &script]).arg(prefix.path("bin/ferrule")).output();
        assert_eq!(text(&shell.unwrap().stdout), expected);
    }
}

#[test]
fn the_libraries_follow_the_users_own_and_appear_once() {
    let prefix = Prefix::new();
    let (own, nested) = (prefix.path("empty.so"), prefix.path("bin/ferrule"));
    let arguments = [nested.to_str().unwrap(), "run", "printenv", "LD_PRELOAD"];
    let output = prefix.run(&[("LD_PRELOAD", &own)], &arguments);
    assert_eq!(text(&output.stdout), format!("{}:{}", own.display(), prefix.libraries().join(":")));
}

#[test]
fn the_users_settings_are_kept_under_any_of_their_names() {
    let own = [("OMPI_MCA_osc", Path::new("rdma")), ("MPICH_NO_LOCAL", Path::new("0"))];
    let output = Prefix::new().run(&own, &["env"]);
    let lines: Vec<_> = text(&output.stdout).lines().collect();
    assert!(lines.contains(&"OMPI_MCA_pml=ucx") && lines.contains(&"OMPI_MCA_osc=rdma"));
    assert!(!lines.contains(&"MPIR_CVAR_NOLOCAL=1"));
}

#[test]
fn open_mpi_is_told_to_pass_the_libraries_to_other_hosts() {
    let prefix = Prefix::new();
    let launcher = prefix.path("bin/orterun");
    let mut cp = Command::new("cp");
    assert!(cp.arg("/bin/echo").arg(&launcher).status().unwrap().success());
    let setting = [("FERRULE_STATS", Path::new("y"))];
    let (exports, ours) = ("-x FERRULE_STATS -x LD_PRELOAD", prefix.libraries().join(":"));
    for (words, expected) in [
        ("-n 2 ./app", format!("{exports} -n 2 ./app")),
        ("./a x:y : -n 2 ./b", format!("{exports} ./a x:y : {exports} -n 2 ./b")),
        ("./a : : ./b :", format!("{exports} ./a : : {exports} ./b :")),
        ("-x LD_PRELOAD=own ./a", format!("-x FERRULE_STATS -x LD_PRELOAD=own:{ours} ./a")),
        (
            "-mca mca_base_env_list A=1",
            "-mca mca_base_env_list A=1;FERRULE_STATS;LD_PRELOAD".into(),
        ),
        (
            "-mca mca_base_env_list_delimiter , -mca mca_base_env_list LD_PRELOAD=own",
            format!(
                "-mca mca_base_env_list_delimiter , -mca mca_base_env_list LD_PRELOAD=own:{ours},FERRULE_STATS"
            ),
        ),
    ] {
        for wrapper in [&[][..], &["timeout", "60"], &["env", "-u", "test"]] {
            let line = wrapper.iter().copied().chain(launcher.to_str()).chain(words.split(' '));
            assert_eq!(text(&prefix.run(&setting, &Vec::from_iter(line)).stdout), expected);
        }
    }
    let words = format!("{} -mca mca_base_env_list A", launcher.display());
    let line = Vec::from_iter(["timeout", "60", "echo"].into_iter().chain(words.split(' ')));
    let output = prefix.run(&[], &line);
    assert_eq!(text(&output.stdout), words, "it is another program's argument");
    assert!(text(&output.stderr).contains("if echo starts"), "{output:?}");
    let list = [("OMPI_MCA_mca_base_env_list", Path::new("A"))];
    assert_eq!(text(&prefix.run(&list, &[launcher.to_str().unwrap(), "./a"]).stdout), "./a");
    assert_eq!(text(&prefix.run(&list, &["printenv", list[0].0]).stdout), "A;LD_PRELOAD");
}

#[test]
fn a_list_that_hydra_or_env_is_to_preload_gets_the_libraries_too() {
    let prefix = Prefix::new();
    let output =
        prefix.run(&[], &["env", "A=1", "LD_PRELOAD=", "nice", "--", "printenv", "LD_PRELOAD"]);
    assert_eq!(text(&output.stdout), prefix.libraries().join(":"));
    for words in ["-genv LD_PRELOAD own", "-env LD_PRELOAD=own", "env A=1 LD_PRELOAD=own"] {
        let line = Vec::from_iter(["echo", "-v"].into_iter().chain(words.split(' ')));
        let expected = format!("-v {words}:{}", prefix.libraries().join(":"));
        assert_eq!(text(&prefix.run(&[], &line).stdout), expected);
    }
}

#[test]
fn a_launcher_is_open_mpis_if_ompi_info_stands_beside_it() {
    for name in ["bin/mpirun", "bin/mpirun.openmpi"] {
        let prefix = Prefix::new();
        let launcher = prefix.path(name);
        assert!(Command::new("cp").arg("/bin/echo").arg(&launcher).status().unwrap().success());
        let launch = || prefix.run(&[], &[launcher.to_str().unwrap(), "./app"]).stdout;
        assert_eq!(text(&launch()), "./app");
        std::fs::write(prefix.path("bin/ompi_info"), "").unwrap();
        assert_eq!(text(&launch()), "-x LD_PRELOAD ./app");
    }
}

#[test]
fn the_status_is_the_programs_or_says_what_was_missing() {
    let prefix = Prefix::new();
    assert_eq!(prefix.run(&[], &["sh", "-c", "exit 7"]).status.code(), Some(7));
    assert_eq!(prefix.run(&[], &["no-such-program"]).status.code(), Some(127));

    let output = prefix.run(&[("FERRULE_LIBRARY_DIR", &prefix.path("bin"))], &["true"]);
    assert_eq!(output.status.code(), Some(125));
    let wanted = format!("cannot find libucp.so.0 in {}", prefix.path("bin").display());
    assert!(text(&output.stderr).contains(&wanted));
}

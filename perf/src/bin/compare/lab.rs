//! Builds the programs, finds the libraries, and makes single runs.

use crate::rows::{Program, Rivals, Row, Run, Unit};
use crate::{Options, twin};
use anyhow::{Context, Result, bail, ensure};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const SOURCES: &str = env!("CARGO_MANIFEST_DIR");
const C_FLAGS: [&str; 6] = ["-O2", "-g", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-pthread"];
const COUNTED_MESSAGES: u32 = 10_000;

/// A `libucp.so.0`, and its companions.
struct Library {
    label: String,
    folder: PathBuf,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Subject,
    Rival,
    Floor,
}

pub struct Contender<'a> {
    pub label: &'a str,
    pub role: Role,
    /// `None` leaves the choice to the program.
    library: Option<&'a Path>,
    run: Run,
}

pub struct Lab {
    /// Where the programs are built: `target/perf`.
    workbench: PathBuf,
    ferrule: PathBuf,
    peers: Vec<Library>,
    mpirun: PathBuf,
    seconds: f64,
}

fn output_of(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot start {program}"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} ended with {}: {}", output.status, errors.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub fn figure_in(output: &str, unit: Unit) -> Result<f64> {
    let mut figures = output.split([',', '\n']);
    match figures.find_map(|figure| figure.strip_suffix(unit.symbol())?.trim().parse().ok()) {
        Some(figure) => Ok(figure),
        None => bail!("there is no figure in {} in '{}'", unit.symbol(), output.trim()),
    }
}

/// Compiles the C files in `folder`, unless `program` is newer than all that the folder holds.
fn build(compiler: &mut Command, folder: &str, program: &Path, libraries: &[&str]) -> Result<()> {
    let modified = |path: &Path| path.metadata().and_then(|metadata| metadata.modified()).ok();
    let entries = fs::read_dir(Path::new(SOURCES).join(folder))?;
    let mut files = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    if files.iter().any(|file| modified(file) >= modified(program)) {
        files.retain(|file| file.extension().is_some_and(|extension| extension == "c"));
        output_of(compiler.args(C_FLAGS).arg("-o").arg(program).args(files).args(libraries))?;
    }
    Ok(())
}

pub fn describe_machine() -> String {
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let count = std::thread::available_parallelism().map_or(1, usize::from);
    let model = model.map_or(env::consts::ARCH, |(_, model)| model);
    format!("{count} CPUs ({model}), Linux {}", kernel.trim())
}

impl Lab {
    pub fn set_up(options: &Options, rows: &[Row]) -> Result<Self> {
        let this = env::current_exe()?;
        let target = this.ancestors().nth(2).context("this program is not in a target folder")?;
        let built = Path::new(SOURCES).join("../dist/lib/ferrule");
        let mut lab = Self {
            workbench: target.join("perf"),
            ferrule: PathBuf::new(),
            peers: Vec::new(),
            mpirun: options.mpirun.clone().unwrap_or_default(),
            seconds: options.seconds,
        };
        fs::create_dir_all(&lab.workbench)?;
        build(&mut Command::new("cc"), "c", &lab.ucp_bench(), &["-lucp", "-lucs"])
            .context("cannot build ucp_bench, which needs cc and UCX's headers (`make deps`)")?;
        let ferrule = lab.identify(Some(options.ferrule.as_ref().unwrap_or(&built)));
        lab.ferrule = ferrule.context("cannot load Ferrule; run `make` first")?.folder;

        let system = (!options.no_system_ucx).then_some(None);
        for place in options.ucx.iter().map(|place| Some(&**place)).chain(system) {
            lab.peers.push(lab.identify(place)?);
        }
        if rows.iter().any(|row| row.subject.program == Program::MpiOnUcp) {
            let name = lab.mpirun.file_name().unwrap_or_default().to_string_lossy();
            let mpicc = name.replace("mpirun", "mpicc").replace("mpiexec", "mpicc");
            let mut compiler = Command::new(lab.mpirun.with_file_name(mpicc));
            // The last one may have been built for another MPI.
            let _ = fs::remove_file(lab.mpi_bench());
            build(compiler.env("OMPI_CC", "cc"), "mpi", &lab.mpi_bench(), &[])?;
        }
        Ok(lab)
    }

    fn ucp_bench(&self) -> PathBuf {
        self.workbench.join("ucp_bench")
    }

    fn mpi_bench(&self) -> PathBuf {
        self.workbench.join("mpi_bench")
    }

    /// Asks the program what it loaded, lest one library be measured under another's name.
    fn identify(&self, place: Option<&Path>) -> Result<Library> {
        let mut command = Command::new(self.ucp_bench());
        command.arg("-V").env_remove("LD_LIBRARY_PATH").env_remove("LD_PRELOAD");
        if let Some(place) = place {
            let folders = [place.into(), place.join("lib"), place.join("lib64")];
            let found = folders.into_iter().find(|folder| folder.join("libucp.so.0").exists());
            let found = found.with_context(|| format!("no libucp.so.0 in {}", place.display()))?;
            command.env("LD_LIBRARY_PATH", found.canonicalize()?);
        }
        let answer = output_of(&mut command)?;
        let (version, path) = answer.trim().split_once(' ').context("no version was printed")?;
        if let Some(place) = place {
            let inside = Path::new(path).starts_with(place.canonicalize()?);
            ensure!(inside, "the loader passed over {} and took {path}", place.display());
        }
        let folder = Path::new(path).with_file_name("");
        Ok(Library { label: format!("UCX {version}"), folder })
    }

    /// Ferrule comes first.
    pub fn contenders<'a>(&'a self, row: &Row) -> Vec<Contender<'a>> {
        let entry =
            |label, role, library, run: &Run| Contender { label, role, library, run: run.clone() };
        let (ferrule, subject) = (Some(&*self.ferrule), &row.subject);
        let mut all = vec![entry("Ferrule", Role::Subject, ferrule, subject)];
        match &row.rivals {
            Rivals::Ucx => all.extend(
                self.peers
                    .iter()
                    .map(|peer| entry(&peer.label, Role::Rival, Some(&peer.folder), subject)),
            ),
            Rivals::Itself(label, run) => all.push(entry(label, Role::Rival, ferrule, run)),
            Rivals::OpenMpi => {
                let ob1 = Run { program: Program::MpiOnOb1, ..subject.clone() };
                all.push(entry("its UCX", Role::Rival, None, subject));
                all.push(entry("ob1", Role::Rival, None, &ob1));
            }
        }
        all.extend(row.floor.iter().map(|(label, run)| entry(label, Role::Floor, None, run)));
        all
    }

    fn profile(&self, contender: &Contender<'_>) -> PathBuf {
        self.workbench.join(format!("callgrind.{}", contender.label.replace(' ', "-")))
    }

    pub fn command(&self, contender: &Contender<'_>) -> Result<Command> {
        let Contender { run, library, .. } = contender;
        let mut command = match run.program {
            Program::C => Command::new(self.ucp_bench()),
            Program::Rust => Command::new(env::current_exe()?),
            Program::Callgrind => self.callgrind(&self.profile(contender)),
            Program::MpiOnUcp => self.mpirun("ucx", *library),
            Program::MpiOnOb1 => self.mpirun("ob1", None),
        };
        command.args((run.program == Program::Rust).then_some(twin::FLAG));
        command.env_remove("LD_LIBRARY_PATH");
        if let (Some(folder), Program::C | Program::Callgrind) = (library, run.program) {
            command.env("LD_LIBRARY_PATH", folder);
        }
        command.envs(run.variable).args(run.arguments.split(' '));
        command.args(["-t", &self.seconds.to_string()]);
        Ok(command)
    }

    pub fn run(&self, contender: &Contender<'_>, unit: Unit) -> Result<f64> {
        let output = output_of(&mut self.command(contender)?)?;
        if contender.run.program == Program::Callgrind {
            let profile = fs::read_to_string(self.profile(contender))?;
            let total = profile.lines().find_map(|line| line.strip_prefix("totals: "));
            let total: f64 = total.context("callgrind's profile has no total")?.trim().parse()?;
            return Ok(total / f64::from(COUNTED_MESSAGES));
        }
        figure_in(&output, unit)
    }

    fn callgrind(&self, profile: &Path) -> Command {
        let mut command = Command::new("valgrind");
        command.args(["--quiet", "--tool=callgrind", "--toggle-collect=counted_messages*"]);
        command.arg(format!("--callgrind-out-file={}", profile.display()));
        command.arg(self.ucp_bench()).args(["-n", &COUNTED_MESSAGES.to_string()]);
        command
    }

    /// Open MPI opens the machine's real interfaces, so it gets a network namespace with none.
    fn mpirun(&self, pml: &str, preload: Option<&Path>) -> Command {
        let mut command = Command::new("unshare");
        let inside = r#"PATH=$PATH:/usr/sbin ip link set lo up && exec timeout 60 "$@""#;
        command.args(["--net", "--map-root-user", "sh", "-c", inside, "sh"]).arg(&self.mpirun);
        command.args(["--allow-run-as-root", "-n", "2", "--bind-to", "core"]);
        let any = [("pml_ucx_tls", "any"), ("pml_ucx_devices", "any")];
        let osc = if pml == "ucx" { "ucx" } else { "^ucx" };
        for (name, value) in [("pml", pml), ("osc", osc)].into_iter().chain(any) {
            command.args(["--mca", name, value]);
        }
        // A run path in Open MPI would beat LD_LIBRARY_PATH.
        if let Some(folder) = preload {
            let libraries =
                ["p", "s", "t", "m"].map(|x| format!("{}/libuc{x}.so.0", folder.display()));
            command.args(["-x", &format!("LD_PRELOAD={}", libraries.join(":"))]);
        }
        command.env("UCX_TLS", "sm,self").env("UCX_NET_DEVICES", "lo").arg(self.mpi_bench());
        command
    }
}

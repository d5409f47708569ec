//! What is compared with what, and the target of each row.

use crate::plot::size_label;

/// Which of a run's figures a row takes.
#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Nanoseconds,
    Milliseconds,
    GigabytesPerSecond,
    Percent,
    Instructions,
}

impl Unit {
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Nanoseconds => "ns",
            Self::Milliseconds => "ms",
            Self::GigabytesPerSecond => "GB/s",
            Self::Percent => "%",
            Self::Instructions => "instr",
        }
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    None,
    /// At least this many times as fast as the best rival.
    Ratio(f64),
    Below(f64),
    Above(f64),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    C,
    Rust,
    Callgrind,
    MpiOnUcp,
    MpiOnOb1,
}

/// One way to run a program.
#[derive(Clone)]
pub struct Run {
    pub program: Program,
    pub arguments: String,
    pub variable: Option<(&'static str, &'static str)>,
}

impl Run {
    fn new(program: Program, arguments: impl Into<String>) -> Self {
        Self { program, arguments: arguments.into(), variable: None }
    }
}

pub enum Rivals {
    /// The same run on each UCX.
    Ucx,
    /// Another run on Ferrule.
    Itself(&'static str, Run),
    /// The same program on Open MPI's own UCX, and on ob1.
    OpenMpi,
}

pub struct Row {
    pub name: String,
    pub subject: Run,
    pub rivals: Rivals,
    /// What the machine does with no library.
    pub floor: Option<(&'static str, Run)>,
    pub unit: Unit,
    pub target: Target,
    /// The plot's panel, and the size.
    pub swept: Option<(String, usize)>,
    /// Its runs stay alive from round to round.
    pub takes_turns: bool,
}

/// Slower than the rival by at most `percent`.
fn within(percent: f64) -> Target {
    Target::Ratio(1.0 / (1.0 + percent / 100.0))
}

fn row(name: impl Into<String>, arguments: impl Into<String>, target: Target) -> Row {
    let (name, subject) = (name.into(), Run::new(Program::C, arguments));
    let unit = if name.contains("-bw") { Unit::GigabytesPerSecond } else { Unit::Nanoseconds };
    Row {
        name,
        subject,
        rivals: Rivals::Ucx,
        floor: None,
        unit,
        target,
        swept: None,
        takes_turns: false,
    }
}

impl Row {
    fn floor(self, label: &'static str, arguments: &str) -> Self {
        Self { floor: Some((label, Run::new(Program::C, arguments))), ..self }
    }

    fn against(self, label: &'static str, run: Run) -> Self {
        Self { rivals: Rivals::Itself(label, run), ..self }
    }

    fn unit(self, unit: Unit) -> Self {
        Self { unit, ..self }
    }

    fn program(mut self, program: Program) -> Self {
        self.subject.program = program;
        self
    }
}

const TRANSPORTS: [&str; 2] = ["shm", "tcp"];

pub fn all(sizes: &[usize], with_mpi: bool) -> Vec<Row> {
    let mut rows = tagged();
    rows.extend(one_sided_and_active());
    rows.extend(habits());
    rows.extend(progress());
    rows.extend(scale());
    rows.extend(overheads());
    if with_mpi {
        rows.extend(mpi());
    }
    rows.extend(rdma());
    rows.extend(sweep(sizes));
    rows
}

fn tagged() -> Vec<Row> {
    use Target::Ratio;
    vec![
        row("shm/tag-lat-8", "tag_lat", Ratio(1.15)).floor("bare cache line", "line_lat"),
        row("shm/tag-lat-4k", "tag_lat -s 4k", Ratio(1.1)),
        row("shm/tag-rate-8", "tag_bw", Ratio(1.6)),
        row("shm/tag-bw-64k", "tag_bw -s 64k", Ratio(1.5)),
        row("shm/tag-bw-1m", "tag_bw -s 1m", Ratio(1.5)),
        row("shm/match-posted", "match_posted", Ratio(200.0)),
        row("shm/match-unexpected", "match_unexpected", Ratio(200.0)),
        row("tcp/tag-lat-8", "tag_lat -x tcp", Ratio(1.05)).floor("bare socket", "socket_lat"),
        row("tcp/tag-rate-8", "tag_bw -x tcp", Ratio(10.0)).floor("bare socket", "socket_bw"),
        row("tcp/tag-bw-1m", "tag_bw -x tcp -s 1m", Ratio(1.1))
            .floor("bare socket", "socket_bw -s 1m"),
    ]
}

fn one_sided_and_active() -> Vec<Row> {
    let mut rows = Vec::new();
    for transport in TRANSPORTS {
        for operation in ["put", "get", "atomic", "am"] {
            for (figure, case) in [("lat", "lat"), ("rate", "bw")] {
                let name = format!("{transport}/{operation}-{figure}-8");
                let arguments = format!("{operation}_{case} -x {transport}");
                rows.push(row(name, arguments, Target::Ratio(1.0)));
            }
        }
        for operation in ["put", "get"] {
            for (figure, flag) in [("lat", " -w 1"), ("rate", ""), ("polled-rate", " -P")] {
                let name = format!("{transport}/flushed-{operation}-{figure}-8");
                let arguments = format!("{operation}_bw -N{flag} -x {transport}");
                rows.push(row(name, arguments, Target::Ratio(1.0)));
            }
        }
    }
    rows
}

/// What programs do besides ping-pongs and windows.
fn habits() -> [Row; 4] {
    [
        row("habits/sends-before-computing", "computing_sender -x tcp", within(10.0)),
        row("habits/a-flush-for-each-put", "flush_bw -x tcp", Target::Ratio(1.0)),
        row("habits/waiting-lat-8", "wait_lat", Target::Ratio(1.0)),
        row("habits/iov-lat-8k", "iov_lat -s 8k", Target::Ratio(1.0)),
    ]
}

fn progress() -> Vec<Row> {
    let mut rows = vec![
        row("progress/one-core", "tag_lat -1", Target::Ratio(200.0)),
        row("progress/one-core-late", "tag_lat -1 -C", Target::Ratio(200.0)),
        row("progress/spinning-thread", "tag_lat -S", Target::Ratio(2.0)),
    ];
    for transport in TRANSPORTS {
        // The sender gives up sleeping after 250 ms.
        let arguments = format!("sleeping_sender -s 16m -x {transport}");
        let name = format!("progress/sleeping-sender-{transport}");
        rows.push(row(name, arguments, Target::Below(250.0)).unit(Unit::Milliseconds));
    }
    for (name, case) in [("put-8", "put_bw -w 1"), ("get-8", "get_lat"), ("put-1m", "put_bw -s 1m")]
    {
        let name = format!("progress/computing-target-{name}");
        rows.push(row(name, format!("{case} -o -g 100"), Target::None));
    }
    rows.extend([
        row("progress/pausing-target-put-1m", "put_bw -s 1m -o -g 10", Target::None),
        row("progress/computing-origin-get-1m", "get_lat -s 1m -o -G 200", Target::None),
    ]);
    let variable = Some(("FERRULE_ASYNC_PROGRESS", "n"));
    let without = Run { variable, ..Run::new(Program::C, "tag_lat") };
    rows.extend([
        row("progress/idle-cpu", "idle_cpu", Target::Below(0.1)).unit(Unit::Percent),
        row("progress/async-cost", "tag_lat", within(3.0)).against("no async progress", without),
    ]);
    rows
}

fn scale() -> Vec<Row> {
    vec![
        row("scale/256-idle-peers", "tag_lat -i 256", within(10.0))
            .against("no idle peers", Run::new(Program::C, "tag_lat")),
        row("scale/16-senders", "senders", Target::Ratio(1.0)),
        // The slowest sender's count, as a part of an even share.
        row("scale/16-senders-fairness", "senders", Target::Above(25.0)).unit(Unit::Percent),
        row("scale/create-endpoint", "endpoints", Target::None),
    ]
}

fn overheads() -> Vec<Row> {
    let in_rust = |name, case| {
        let in_c = Run::new(Program::C, case);
        row(name, case, within(5.0)).program(Program::Rust).against("the C ABI", in_c)
    };
    vec![
        in_rust("rust/tag-lat-8", "tag_lat"),
        in_rust("rust/tag-rate-8", "tag_bw"),
        row("cost/send-and-receive", "short_path", Target::None),
        row("cost/instructions", "short_path", Target::None)
            .program(Program::Callgrind)
            .unit(Unit::Instructions),
    ]
}

fn mpi() -> [Row; 16] {
    const CASES: [(&str, &str, f64); 16] = [
        ("lat-8", "tag_lat", 1.05),
        ("rate-8", "tag_bw", 1.25),
        ("blocking-rate-8", "blocking_bw", 1.0),
        ("lat-16k", "medium_lat", 1.0),
        ("probed-lat-8", "probed_lat", 1.0),
        ("probed-lat-16k", "probed_medium", 1.0),
        ("self-lat-8", "self_lat", 1.0),
        ("sync-lat-8", "sync_lat", 1.0),
        ("sync-rate-8", "sync_bw", 1.0),
        ("derived-lat-8", "derived_lat", 1.0),
        ("derived-rate-8", "derived_bw", 1.0),
        ("derived-lat-64k", "derived_long", 1.0),
        ("derived-lat-32m", "derived_huge", 1.0),
        ("threaded-lat-8", "threaded_lat", 1.0),
        ("threaded-rate-8", "threaded_bw", 1.0),
        ("rma-rate-8", "rma_bw", 1.0),
    ];
    CASES.map(|(name, case, ratio)| {
        let row = row(format!("mpi/{name}"), case, Target::Ratio(ratio)).program(Program::MpiOnUcp);
        Row { rivals: Rivals::OpenMpi, ..row }
    })
}

fn rdma() -> Vec<Row> {
    const CASES: [(&str, &str); 12] = [
        ("tag-lat-8", "tag_lat -m -n 8"),
        ("tag-lat-4k", "tag_lat -s 4k -m -n 2"),
        ("tag-rate-8", "tag_bw"),
        ("tag-bw-64k", "tag_bw -s 64k -w 8"),
        ("tag-bw-1m", "tag_bw -s 1m -w 2"),
        ("put-lat-8", "put_lat -m -n 8"),
        ("put-rate-8", "put_bw"),
        ("get-lat-8", "get_lat -m -n 8"),
        ("get-rate-8", "get_bw"),
        ("flushed-put-lat-8", "put_bw -N -w 1 -m -n 8"),
        ("flushed-get-lat-8", "get_bw -N -w 1 -m -n 8"),
        ("atomic-lat-8", "atomic_lat -m -n 8"),
    ];
    let over = |transport| {
        CASES.map(|(name, case)| {
            let name = format!("rdma/{transport}/{name}");
            let row = row(name, format!("{case} -x {transport}"), Target::Ratio(1.0));
            Row { takes_turns: true, ..row }
        })
    };
    ["rc", "ud"].into_iter().flat_map(over).collect()
}

fn sweep(sizes: &[usize]) -> Vec<Row> {
    const KINDS: [(&str, &str, &str, &str); 8] = [
        ("tag", "tag", "", "tagged"),
        ("unexpected", "tag", " -u", "tagged, unexpected"),
        ("read", "tag", " -r", "tagged, every byte read"),
        ("am", "am", "", "active messages"),
        ("put", "put", "", "put"),
        ("get", "get", "", "get"),
        ("own-put", "put", " -o", "put, the program's memory"),
        ("own-get", "get", " -o", "get, the program's memory"),
    ];
    let powers: Vec<usize> = (0..=13).map(|power| 1 << (2 * power)).collect();
    let mut rows = Vec::new();
    for transport in TRANSPORTS {
        for (kind, operation, flags, meaning) in KINDS {
            for (figure, heading) in [("lat", "Latency"), ("bw", "Bandwidth")] {
                for &size in if sizes.is_empty() { &powers } else { sizes } {
                    let label = size_label(size).replace(' ', "");
                    let name = format!("sweep/{transport}/{kind}-{figure}/{label}");
                    let arguments = format!("{operation}_{figure} -x {transport} -s {size}{flags}");
                    let swept = Some((format!("{heading}: {transport}, {meaning}"), size));
                    rows.push(Row { swept, ..row(name, arguments, within(10.0)) });
                }
            }
        }
    }
    rows
}

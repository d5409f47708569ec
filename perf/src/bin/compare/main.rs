//! Runs one C program against Ferrule and each installed UCX in turn, and prints the ratios.

mod lab;
// A link to the command's, so that the `ferrule` package need not publish a library.
mod plot;
mod rows;
mod score;
mod turns;
mod twin;

use anyhow::{Result, ensure};
use clap::Parser;
use lab::Lab;
use plot::Panel;
use rows::{Row, Unit};
use score::{Score, Verdict};
use std::{path::PathBuf, process::ExitCode};

const EXAMPLES: &str = "\
Examples:
  compare                                  every row but the sweep and rdma
  compare --rounds 5 shm/tag tcp/tag-lat   rows whose names contain either
  compare --mpirun DIR/bin/mpirun mpi      Open MPI on Ferrule, on UCX and on ob1
  compare 'sweep/shm/*-bw' --sizes 4k,8k   some of the sweep
  compare 'sweep/*/tag' --plot sizes.svg   latency and bandwidth against size

The exit status is 1 if a run failed, and 0 otherwise, even if a target was missed.";

/// Compares Ferrule with UCX, in turn and in short rounds.
///
/// The ratio is the median of the rounds' ratios against the best rival; above 1, Ferrule wins.
#[derive(Parser)]
#[command(after_help = EXAMPLES)]
struct Options {
    /// Run the rows whose names contain this; `*` stands for anything. The `sweep...` and `rdma...` rows run only by name
    filters: Vec<String>,
    /// How many times each library runs each row
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long each run measures
    #[arg(long, default_value_t = 0.1)]
    seconds: f64,
    /// The folder with Ferrule's libucp.so.0 [default: dist/lib/ferrule]
    #[arg(long, value_name = "DIR")]
    ferrule: Option<PathBuf>,
    /// A UCX to compare with: its prefix, or the folder with its libucp.so.0. May be repeated
    #[arg(long, value_name = "DIR")]
    ucx: Vec<PathBuf>,
    /// Leave out the UCX that the system's loader finds
    #[arg(long)]
    no_system_ucx: bool,
    /// Open MPI's launcher, for the mpi rows
    #[arg(long, value_name = "PATH")]
    mpirun: Option<PathBuf>,
    /// The sweep's sizes [default: the powers of 4 from 1 to 64m]
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    sizes: Vec<usize>,
    /// Draw the sweep's rows in this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Run nothing; print each row's name and the arguments that run it alone
    #[arg(long)]
    list: bool,
}

fn parse_size(text: &str) -> Result<usize, String> {
    use ucs::settings::{Size, Value};
    Size::parse(text).map(|size| size.0).map_err(|expected| format!("expected {expected}"))
}

fn selects(filter: &str, name: &str) -> bool {
    let mut rest = name;
    ["sweep", "rdma"].iter().all(|group| filter.starts_with(group) == name.starts_with(group))
        && filter
            .split('*')
            .all(|part| rest.split_once(part).map(|(_, after)| rest = after).is_some())
}

fn chosen_rows(options: &Options) -> Result<Vec<Row>> {
    let mut rows = rows::all(&options.sizes, options.mpirun.is_some());
    for filter in &options.filters {
        let known = rows.iter().any(|row| selects(filter, &row.name));
        ensure!(known, "no row matches '{filter}'; see --list (the mpi rows need --mpirun)");
    }
    rows.retain(|row| match options.filters.as_slice() {
        [] => selects("", &row.name),
        filters => filters.iter().any(|filter| selects(filter, &row.name)),
    });
    let drawable = options.plot.is_none() || rows.iter().any(|row| row.swept.is_some());
    ensure!(drawable, "--plot draws the sweep; add a filter such as sweep/shm/tag");
    Ok(rows)
}

fn add_to_plot(panels: &mut Vec<Panel>, row: &Row, score: &Score) {
    let Some((title, size)) = &row.swept else { return };
    let (unit, scale) = match row.unit {
        Unit::Nanoseconds => ("µs", 1e-3),
        other => (other.symbol(), 1.0),
    };
    if panels.last().is_none_or(|panel| panel.title != *title) {
        panels.push(Panel::new(title, unit));
    }
    if let Some(panel) = panels.last_mut() {
        score.medians().for_each(|(label, median)| panel.add(label, *size, median * scale));
    }
}

fn main() -> Result<ExitCode> {
    if let [_, flag, case @ ..] = &Vec::from_iter(std::env::args())[..]
        && flag == twin::FLAG
    {
        return twin::run(case).map(|()| ExitCode::SUCCESS);
    }
    let options = Options::parse();
    let rows = chosen_rows(&options)?;
    if options.list {
        rows.iter().for_each(|row| println!("{:<34}{}", row.name, row.subject.arguments));
        return Ok(ExitCode::SUCCESS);
    }
    let lab = Lab::set_up(&options, &rows)?;
    println!("{} rounds of {} s on {}\n", options.rounds, options.seconds, lab::describe_machine());
    score::print_header();
    let (mut missed, mut failed, mut panels) = (0, 0, Vec::new());
    for row in &rows {
        match Score::measure(&lab, row, options.rounds) {
            Ok(score) => {
                score.print(row);
                missed += usize::from(score.verdict(row) == Verdict::Missed);
                add_to_plot(&mut panels, row, &score);
            }
            Err(error) => {
                println!("{:<34}failed: {error:#}", row.name);
                failed += 1;
            }
        }
    }
    println!("\n{} rows: {missed} missed, {failed} failed", rows.len());
    if let Some(path) = &options.plot {
        plot::save(&panels, path)?;
    }
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

#[cfg(test)]
mod tests {
    use super::selects;

    #[test]
    fn filters_match_parts_in_order_and_reach_the_sweep_only_by_name() {
        assert!(selects("shm/*-bw", "shm/tag-bw-1m"));
        assert!(!selects("bw*shm", "shm/tag-bw-1m"));
        assert!(!selects("shm", "sweep/shm/tag-bw/1MiB"));
        assert!(selects("sweep*tag", "sweep/shm/tag-bw/1MiB"));
    }
}

//! The results as a table, CSV or JSON, and as a plot.

use super::options::Output;
use super::spec::grouped;
use super::tally::Figures;
use crate::plot::{self, Panel, size_label};
use crate::stdout;
use anyhow::Result;
use serde::Serialize;
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

const MIB: f64 = (1 << 20) as f64;

#[derive(Serialize)]
struct Row {
    /// The name that each batch file gave the test.
    names: Vec<String>,
    #[serde(flatten)]
    figures: Figures,
}

/// Prints each row as it comes, except in JSON, which is one document.
pub struct Report<'a> {
    output: &'a Output,
    batch_files: &'a [PathBuf],
    name_width: usize,
    rows: Vec<Row>,
}

/// What the table and the progress bar call a test.
pub fn title(names: &[String], test: impl ToString) -> String {
    if names.is_empty() { test.to_string() } else { names.join("/") }
}

/// Leaves `path` as it is. A pipe is not tried, since its reader would take that for the end.
pub fn check_writable(path: &Path) -> io::Result<()> {
    match File::create_new(path) {
        Ok(_) => fs::remove_file(path),
        Err(_) if path.is_file() || path.is_dir() => {
            File::options().write(true).open(path).map(drop)
        }
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        Err(error) => Err(error),
    }
}

impl<'a> Report<'a> {
    pub fn new(output: &'a Output, batch_files: &'a [PathBuf], longest_title: usize) -> Self {
        Self { output, batch_files, name_width: longest_title.max(4), rows: Vec::new() }
    }

    pub fn add(&mut self, names: &[String], figures: Figures) -> Result<()> {
        let row = Row { names: names.into(), figures };
        let lines = if self.output.csv { self.csv(&row) } else { self.table(&row) };
        if !self.output.json {
            let without_heading = usize::from(!self.rows.is_empty());
            stdout::print(lines[without_heading..].join("\n") + "\n")?;
        }
        self.rows.push(row);
        Ok(())
    }

    /// The heading and the row.
    fn table(&self, Row { names, figures }: &Row) -> [String; 2] {
        let number = |text: String| if self.output.numeric { grouped(text) } else { text };
        let latency = &figures.latency_ns;
        let (rank, at_rank) = match latency.rank {
            // The next column is p99 already.
            50.0 | 99.0 => ("median".into(), latency.median),
            rank => (format!("p{rank}"), latency.at_rank),
        };
        let columns = [
            (9, "transport".into(), figures.transport.to_owned()),
            (9, "size".into(), size_label(figures.size)),
            (11, format!("{rank} µs"), number(format!("{:.3}", at_rank / 1e3))),
            (11, "p99 µs".into(), number(format!("{:.3}", latency.p99 / 1e3))),
            (11, "MiB/s".into(), number(format!("{:.1}", figures.bytes_per_second / MIB))),
            (12, "messages/s".into(), number(format!("{:.0}", figures.messages_per_second))),
        ];
        let width = self.name_width;
        let mut lines = ["test", &title(names, figures.test)].map(|name| format!("{name:width$}"));
        for (width, heading, value) in columns {
            lines[0] += &format!("  {heading:>width$}");
            lines[1] += &format!("  {value:>width$}");
        }
        lines
    }

    /// `ucx_perftest` has two averages of each figure, which agree in its final line.
    fn csv(&self, Row { names, figures }: &Row) -> [String; 2] {
        let latency = &figures.latency_ns;
        let micros = |nanoseconds: f64| format!("{:.3}", nanoseconds / 1e3);
        let bandwidth = format!("{:.2}", figures.bytes_per_second / MIB);
        let rate = format!("{:.0}", figures.messages_per_second);
        let columns = [
            ("iterations", figures.iterations.to_string()),
            (&*format!("{:?}_percentile_lat", latency.rank), micros(latency.at_rank)),
            ("avg_lat", micros(latency.mean)),
            ("overall_lat", micros(latency.mean)),
            ("avg_bw", bandwidth.clone()),
            ("overall_bw", bandwidth),
            ("avg_mr", rate.clone()),
            ("overall_mr", rate),
            ("p99_lat", micros(latency.p99)),
            ("test", figures.test.to_string()),
            ("size", figures.size.to_string()),
            ("transport", figures.transport.to_owned()),
        ]
        .map(|(heading, value)| (heading.to_owned(), value));
        let files = self.batch_files.iter().map(|file| file.file_name().unwrap_or_default());
        let named =
            files.zip(names).map(|(file, name)| (quoted(&file.to_string_lossy()), quoted(name)));
        let (headings, values): (Vec<_>, Vec<_>) = named.chain(columns).unzip();
        [headings.join(","), values.join(",")]
    }

    pub fn finish(self) -> Result<()> {
        if self.rows.is_empty() {
            return Ok(());
        } else if self.output.json {
            stdout::print(serde_json::to_string_pretty(&self.rows)? + "\n")?;
        }
        let Some(path) = &self.output.plot else { return Ok(()) };
        let mut panels = [Panel::new("Median latency", "µs"), Panel::new("Bandwidth", "MiB/s")];
        for (Row { figures, .. }, label) in self.rows.iter().zip(self.curves()) {
            panels[0].add(&label, figures.size, figures.latency_ns.median / 1e3);
            panels[1].add(&label, figures.size, figures.bytes_per_second / MIB);
        }
        plot::save(&panels, path)
    }

    /// Each row's curve. Its label is short, unless that would give it two points of one size.
    fn curves(&self) -> Vec<String> {
        let label = |names: &[String], Row { figures, .. }: &Row| {
            format!("{} over {}", title(names, figures.test), figures.transport)
        };
        let short = self.rows.iter().map(|row| (row, label(&self.names_across_sizes(row), row)));
        let (mut points, mut crowded) = (HashSet::new(), HashSet::new());
        for (row, curve) in short.clone() {
            if !points.insert((curve.clone(), row.figures.size)) {
                crowded.insert(curve);
            }
        }
        short
            .map(|(row, it)| if crowded.contains(&it) { label(&row.names, row) } else { it })
            .collect()
    }

    /// Its names, less those that always go with one size, as those of a file of sizes do.
    fn names_across_sizes(&self, Row { names, figures }: &Row) -> Vec<String> {
        let spans_sizes = |&(file, name): &(usize, &String)| {
            self.rows.iter().any(|row| row.names[file] == *name && row.figures.size != figures.size)
        };
        names.iter().enumerate().filter(spans_sizes).map(|(_, name)| name.clone()).collect()
    }
}

fn quoted(field: &str) -> String {
    if field.contains([',', '"']) {
        format!("\"{}\"", field.replace('"', "\"\""))
    } else {
        field.into()
    }
}

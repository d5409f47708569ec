//! The rounds of one row, and the line that reports them.

use crate::lab::{Contender, Lab, Role, figure_in};
use crate::rows::{Program, Row, Target, Unit};
use crate::turns::{ROUNDS_A_RUN, Waiting};
use anyhow::{Context, Result};

/// Each contender's figures, round by round. Ferrule's come first.
pub struct Score(Vec<Series>);

struct Series {
    label: String,
    role: Role,
    figures: Vec<f64>,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Met,
    Missed,
    /// There is no target, or no rival to measure it against.
    Open,
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut sorted: Vec<f64> = values.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

impl Score {
    /// The order rotates, so that nobody always runs first.
    pub fn measure(lab: &Lab, row: &Row, rounds: u32) -> Result<Self> {
        let rounds = if row.subject.program == Program::Callgrind { 1 } else { rounds as usize };
        let contenders = lab.contenders(row);
        let start = |&Contender { label, role, .. }: &Contender<'_>| Series {
            label: label.into(),
            role,
            figures: Vec::new(),
        };
        let mut all: Vec<Series> = contenders.iter().map(start).collect();
        let mut waiting = Vec::new();
        for round in 0..rounds {
            if row.takes_turns && round % ROUNDS_A_RUN == 0 {
                let start = |contender| Waiting::start(lab.command(contender)?);
                waiting = contenders.iter().map(start).collect::<Result<_>>()?;
            }
            for turn in 0..contenders.len() {
                let index = (round + turn) % contenders.len();
                let contender = &contenders[index];
                let figure = match waiting.get_mut(index) {
                    Some(run) => run.take_turn().and_then(|line| figure_in(&line, row.unit)),
                    None => lab.run(contender, row.unit),
                };
                all[index].figures.push(figure.context(contender.label.to_owned())?);
            }
        }
        Ok(Self(all))
    }

    pub fn medians(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|series| (&*series.label, median(series.figures.iter().copied())))
    }

    /// How many times better Ferrule is than its best rival. Rounds are paired, since the
    /// machine changes speed from one second to the next.
    fn ratio(&self, unit: Unit) -> Option<f64> {
        let against = |rival: &Series| {
            let pairs = self.0[0].figures.iter().zip(&rival.figures);
            median(pairs.map(|(ours, theirs)| match unit {
                Unit::GigabytesPerSecond => ours / theirs,
                _ => theirs / ours,
            }))
        };
        let rivals = self.0.iter().filter(|series| series.role == Role::Rival);
        rivals.map(against).reduce(f64::min).filter(|_| unit != Unit::Percent)
    }

    pub fn verdict(&self, row: &Row) -> Verdict {
        let ours = median(self.0[0].figures.iter().copied());
        let met = match row.target {
            Target::None => None,
            Target::Ratio(wanted) => self.ratio(row.unit).map(|ratio| ratio >= wanted),
            Target::Below(limit) => Some(ours < limit),
            Target::Above(limit) => Some(ours > limit),
        };
        met.map_or(Verdict::Open, |met| if met { Verdict::Met } else { Verdict::Missed })
    }

    pub fn print(&self, row: &Row) {
        let mut medians = self.medians().map(|(label, figure)| (label, show(figure, row.unit)));
        let ours = medians.next().map(|(_, figure)| figure).unwrap_or_default();
        let others: Vec<_> = medians.map(|(label, figure)| format!("{label}: {figure}")).collect();
        let ratio = self.ratio(row.unit).map(|ratio| format!("{ratio:.2}")).unwrap_or_default();
        let target = match row.target {
            Target::None => String::new(),
            Target::Ratio(ratio) => format!("{ratio:.2}"),
            Target::Below(limit) => format!("< {limit} {}", row.unit.symbol()),
            Target::Above(limit) => format!("> {limit} {}", row.unit.symbol()),
        };
        let verdict = if self.verdict(row) == Verdict::Missed { "missed" } else { "" };
        print_line([&row.name, &ours, &ratio, &target, verdict, &others.join(", ")]);
    }
}

pub fn print_header() {
    print_line(["row", "Ferrule", "ratio", "target", "", "beside"]);
}

fn print_line([name, ours, ratio, target, verdict, others]: [&str; 6]) {
    println!("{name:<34}{ours:>12}{ratio:>9}{target:>10}  {verdict:<8}{others}");
}

/// Three significant digits.
fn show(figure: f64, unit: Unit) -> String {
    let (figure, symbol) = match unit {
        Unit::Nanoseconds if figure >= 1e6 => (figure / 1e6, "ms"),
        Unit::Nanoseconds if figure >= 1e3 => (figure / 1e3, "µs"),
        _ => (figure, unit.symbol()),
    };
    let decimals = if figure > 0.0 { (2.0 - figure.log10().floor()).max(0.0) } else { 0.0 };
    format!("{figure:.*} {symbol}", decimals as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn score(ours: [f64; 3], others: &[(Role, [f64; 3])]) -> Score {
        let all = [(Role::Subject, ours)].into_iter().chain(others.iter().copied());
        let series = |(role, figures): (_, [f64; 3])| Series {
            label: String::new(),
            role,
            figures: figures.into(),
        };
        Score(all.map(series).collect())
    }

    #[test]
    fn the_ratio_is_the_median_of_paired_rounds_against_the_best_rival() {
        let others = [
            (Role::Rival, [110.0, 330.0, 400.0]),
            (Role::Rival, [200.0, 600.0, 200.0]),
            (Role::Floor, [50.0, 50.0, 50.0]),
        ];
        let score = score([100.0, 300.0, 100.0], &others);
        assert_eq!(score.ratio(Unit::Nanoseconds), Some(1.1));
        assert_eq!(score.ratio(Unit::GigabytesPerSecond), Some(0.5));
    }

    #[test]
    fn a_target_is_met_only_against_a_rival() {
        let row = crate::rows::all(&[], false).remove(0);
        let verdict = |others: &[_]| score([100.0; 3], others).verdict(&row);
        assert_eq!(verdict(&[(Role::Rival, [120.0; 3])]), Verdict::Met);
        assert_eq!(verdict(&[(Role::Rival, [110.0; 3])]), Verdict::Missed);
        assert_eq!(verdict(&[]), Verdict::Open);
    }
}

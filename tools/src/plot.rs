//! SVG plots of a figure against message size. The comparison in `perf/` shares this file.

use anyhow::{Context, Result};
use plotters::{coord::Shift, prelude::*};
use std::path::Path;

/// One chart, with logarithmic axes.
pub struct Panel {
    pub title: String,
    pub unit: &'static str,
    curves: Vec<Curve>,
}

struct Curve {
    label: String,
    points: Vec<(usize, f64)>,
}

const PANEL_SIZE: (u32, u32) = (520, 360);

/// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

/// `65536` as `64 KiB`. Only exact multiples get a prefix.
pub fn size_label(bytes: usize) -> String {
    let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(3) };
    format!("{} {}", bytes >> (10 * power), ["B", "KiB", "MiB", "GiB"][power])
}

impl Panel {
    pub fn new(title: impl Into<String>, unit: &'static str) -> Self {
        Self { title: title.into(), unit, curves: Vec::new() }
    }

    /// Adds a point to the curve called `label`, unless logarithmic axes have no place for it.
    pub fn add(&mut self, label: &str, size: usize, value: f64) {
        if size == 0 || !value.is_normal() {
            return;
        }
        match self.curves.iter_mut().find(|curve| curve.label == label) {
            Some(curve) => {
                let place = curve.points.partition_point(|&(other, _)| other <= size);
                curve.points.insert(place, (size, value));
            }
            None => self.curves.push(Curve { label: label.into(), points: vec![(size, value)] }),
        }
    }

    fn draw(&self, area: &DrawingArea<SVGBackend<'_>, Shift>) -> Result<()> {
        let points = || self.curves.iter().flat_map(|curve| &curve.points);
        let smallest = points().map(|point| point.0.ilog2()).min().unwrap_or(0);
        let largest = points().map(|point| point.0.ilog2()).max().unwrap_or(0);
        let low = points().map(|point| point.1).reduce(f64::min).unwrap_or(1.0);
        let high = points().map(|point| point.1).reduce(f64::max).unwrap_or(1.0);
        let decade = |power: f64| 10f64.powf(power);
        let sizes = f64::from(smallest) - 0.5..f64::from(largest) + 1.0;
        let values = decade(low.log10().floor())..decade(high.log10().floor() + 1.0);

        let mut chart = ChartBuilder::on(area)
            .caption(&self.title, ("sans-serif", 18))
            .margin(14)
            .x_label_area_size(40)
            .y_label_area_size(64)
            .build_cartesian_2d(sizes, values.log_scale())?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .label_style(("sans-serif", 13))
            .x_desc("message size")
            .y_desc(self.unit)
            .x_labels(8)
            .x_label_formatter(&|&power| {
                let whole = power >= 0.0 && power.fract() == 0.0;
                if whole { size_label(1 << power as u32) } else { String::new() }
            })
            .y_label_formatter(&|&value| (value as f32).to_string())
            .draw()?;
        for (curve, colour) in self.curves.iter().zip(COLOURS.iter().cycle()) {
            let points = curve.points.iter().map(|&(size, value)| ((size as f64).log2(), value));
            let style = colour.filled().stroke_width(2);
            chart
                .draw_series(LineSeries::new(points, style).point_size(2))?
                .label(&curve.label)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 13))
            .background_style(WHITE.mix(0.8))
            .draw()?;
        Ok(())
    }
}

/// Draws the panels two abreast.
pub fn save(panels: &[Panel], path: &Path) -> Result<()> {
    let (rows, columns) = (panels.len().div_ceil(2).max(1), panels.len().clamp(1, 2));
    let mut svg = String::new();
    {
        let size = (PANEL_SIZE.0 * columns as u32, PANEL_SIZE.1 * rows as u32);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        for (panel, area) in panels.iter().zip(page.split_evenly((rows, columns))) {
            panel.draw(&area)?;
        }
        page.present()?;
    }
    std::fs::write(path, svg).with_context(|| format!("cannot write {}", path.display()))
}

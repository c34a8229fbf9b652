//! A line chart as SVG.

use maud::{Markup, html};

const SIZE: [f64; 2] = [360.0, 290.0];
/// Where each axis starts and ends in the picture.
const PLOT: [[f64; 2]; 2] = [[58.0, 344.0], [242.0, 12.0]];

pub(super) struct Series {
    /// `main`, `second`, `third` or `guide`, which the style sheet knows.
    pub class: &'static str,
    pub name: &'static str,
    pub points: Vec<[f64; 2]>,
    pub has_dots: bool,
}

/// About five round numbers that enclose `values`, and the decimals that they need.
fn ticks(values: Vec<f64>) -> (Vec<f64>, usize) {
    let low = values.iter().copied().fold(f64::MAX, f64::min);
    let high = values.iter().copied().fold(f64::MIN, f64::max);
    let rough = (high - low).max(1e-6 * high.abs()).max(1e-9) / 5.0;
    let unit = 10f64.powf(rough.log10().floor());
    let steps = [1.0, 2.0, 5.0].map(|factor| factor * unit);
    let step = steps.into_iter().find(|&step| step >= 0.999 * rough).unwrap_or(10.0 * unit);
    let first = (low / step + 1e-9).floor() as i64;
    let last = ((high / step - 1e-9).ceil() as i64).max(first + 1);
    let decimals = (-step.log10() - 1e-9).ceil().max(0.0) as usize;
    ((first..=last).map(|count| count as f64 * step).collect(), decimals)
}

pub(super) fn chart(title: &str, [x_name, y_name]: [&str; 2], all: &[Series]) -> Markup {
    if all.iter().all(|series| series.class == "guide" || series.points.is_empty()) {
        return html! { figure { figcaption { (title) } p { "Not enough data for this chart." } } };
    }
    let points = || all.iter().flat_map(|series| &series.points);
    let axes = [0, 1].map(|axis| ticks(points().map(|point| point[axis]).collect()));
    let place = |axis: usize, value: f64| {
        let ticks = &axes[axis].0;
        let [start, end] = PLOT[axis];
        let offset = (end - start) * (value - ticks[0]) / (ticks[ticks.len() - 1] - ticks[0]);
        format!("{:.1}", start + offset)
    };
    let label = |axis: usize, tick: f64| format!("{tick:.*}", axes[axis].1);
    let [[left, right], [bottom, top]] = PLOT;
    html! {
        figure {
            figcaption { (title) }
            svg viewBox={ "0 0 " (SIZE[0]) " " (SIZE[1]) } role="img" aria-label=(title) {
                @for &tick in &axes[0].0 {
                    line.grid x1=(place(0, tick)) x2=(place(0, tick)) y1=(top) y2=(bottom) {}
                    text x=(place(0, tick)) y=(bottom + 16.0) text-anchor="middle" { (label(0, tick)) }
                }
                @for &tick in &axes[1].0 {
                    line.grid x1=(left) x2=(right) y1=(place(1, tick)) y2=(place(1, tick)) {}
                    text x=(left - 6.0) y=(place(1, tick)) dy="4" text-anchor="end" { (label(1, tick)) }
                }
                text x=((left + right) / 2.0) y=(SIZE[1] - 10.0) text-anchor="middle" { (x_name) }
                text transform="rotate(-90)" x=(-(top + bottom) / 2.0) y="12" text-anchor="middle" { (y_name) }
                @for series in all {
                    polyline class=(series.class) points={ @for &[x, y] in &series.points { (place(0, x)) "," (place(1, y)) " " } } {}
                    @for &[x, y] in series.points.iter().filter(|_| series.has_dots) {
                        circle class=(series.class) cx=(place(0, x)) cy=(place(1, y)) r="3" {}
                    }
                }
            }
            p.legend { @for series in all { span class=(series.class) { (series.name) } } }
        }
    }
}

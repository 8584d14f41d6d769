//! Line plots as SVG. Each has an opaque background, so it reads the same on light and dark pages.

use std::fmt::Write;

/// After Okabe and Ito, *Color Universal Design*. Each line also has a marker shape of its own.
const COLOURS: [&str; 7] = [
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444",
];
const MARKERS: [&str; 7] = [
    "m-4,0a4,4 0 1,0 8,0a4,4 0 1,0 -8,0",
    "m-3.5,-3.5h7v7h-7z",
    "m0,-5l4.5,8h-9z",
    "m0,-5l5,5l-5,5l-5,-5z",
    "m0,5l4.5,-8h-9z",
    "m5,0l-8,4.5v-9z",
    "m-5,0l8,4.5v-9z",
];
const WIDTH: f64 = 940.0;
const HEIGHT: f64 = 500.0;
const LEFT: f64 = 76.0;
const RIGHT: f64 = 610.0;
const TOP: f64 = 76.0;
const BOTTOM: f64 = 436.0;
const LABEL_SPACING: f64 = 19.0;

pub(crate) struct Plot {
    pub(crate) title: &'static str,
    pub(crate) subtitle: String,
    pub(crate) x: Axis,
    pub(crate) y: Axis,
    pub(crate) lines: Vec<Line>,
}

#[derive(Clone, Copy)]
pub(crate) enum Axis {
    /// It starts at zero.
    Linear(&'static str),
    Log(&'static str),
}

#[derive(Clone)]
pub(crate) struct Line {
    pub(crate) name: String,
    /// Whether it is only there for comparison. It is then dashed.
    pub(crate) is_peer: bool,
    pub(crate) points: Vec<(f64, f64)>,
}

/// An axis that has been fitted to its values.
struct Scale {
    is_log: bool,
    ticks: Vec<f64>,
    pixels: (f64, f64),
}

impl Axis {
    fn label(self) -> &'static str {
        let (Self::Linear(label) | Self::Log(label)) = self;
        label
    }

    fn shows(self, value: f64) -> bool {
        value.is_finite() && (value > 0.0 || matches!(self, Self::Linear(_)))
    }

    fn fit(self, values: impl Iterator<Item = f64> + Clone, pixels: (f64, f64)) -> Scale {
        let low = values.clone().reduce(f64::min).unwrap_or(1.0);
        let high = values.reduce(f64::max).filter(|&high| high > 0.0);
        let high = high.unwrap_or(1.0);
        let round = |steps: &'static [f64]| {
            (-9..12).flat_map(move |power| steps.iter().map(move |step| step * 10f64.powi(power)))
        };
        let ticks = match self {
            Self::Linear(_) => {
                let step = round(&[1.0, 2.0, 5.0]).find(|step| high / step <= 7.0);
                let step = step.unwrap_or(high);
                let count = (high / step).ceil() as u32;
                (0..=count).map(|tick| f64::from(tick) * step).collect()
            }
            Self::Log(_) => {
                let all = Vec::from_iter(round(&[1.0, 2.0, 5.0]));
                let first = all.iter().rposition(|&tick| tick <= low).unwrap_or(0);
                let last = all.iter().position(|&tick| tick >= high).unwrap_or(first);
                all[first..=last.max(first + 1).min(all.len() - 1)].to_vec()
            }
        };
        Scale {
            is_log: matches!(self, Self::Log(_)),
            ticks,
            pixels,
        }
    }
}

impl Scale {
    fn place(&self, value: f64) -> f64 {
        let [low, high, value] = [self.ticks[0], self.ticks[self.ticks.len() - 1], value]
            .map(|value| if self.is_log { value.ln() } else { value });
        self.pixels.0 + (self.pixels.1 - self.pixels.0) * (value - low) / (high - low)
    }
}

impl Plot {
    pub(crate) fn to_svg(&self) -> String {
        let mut lines = self.lines.clone();
        for line in &mut lines {
            line.points
                .retain(|&(x, y)| self.x.shows(x) && self.y.shows(y));
        }
        let points = lines.iter().flat_map(|line| &line.points);
        let x = self.x.fit(points.clone().map(|p| p.0), (LEFT, RIGHT));
        let y = self.y.fit(points.map(|p| p.1), (BOTTOM, TOP));

        let mut svg = Svg(format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" height="{HEIGHT}" role="img" font-family="Helvetica, Arial, sans-serif" font-size="13" fill="#1f2328">
<title>{}</title>
<rect width="{WIDTH}" height="{HEIGHT}" rx="8" fill="#ffffff"/>
"##,
            escape(self.title)
        ));
        svg.text(
            24.0,
            30.0,
            r#"font-size="18" font-weight="bold""#,
            self.title,
        );
        svg.text(24.0, 52.0, r##"fill="#59636e""##, &self.subtitle);
        self.draw_axes(&mut svg, &x, &y);
        draw_lines(&mut svg, &lines, &x, &y);
        svg.0 + "</svg>\n"
    }

    fn draw_axes(&self, svg: &mut Svg, x: &Scale, y: &Scale) {
        let (grid, middle) = (r##"stroke="#e1e4e8""##, r#"text-anchor="middle""#);
        let label = |tick: f64| ((tick * 1e9).round() / 1e9).to_string();
        for &tick in &x.ticks {
            let at = x.place(tick);
            svg.path(&format!("M{at:.1},{TOP}V{BOTTOM}"), grid);
            svg.text(at, BOTTOM + 20.0, middle, &label(tick));
        }
        for &tick in &y.ticks {
            let at = y.place(tick);
            svg.path(&format!("M{LEFT},{at:.1}H{RIGHT}"), grid);
            svg.text(LEFT - 8.0, at + 4.0, r#"text-anchor="end""#, &label(tick));
        }
        svg.text((LEFT + RIGHT) / 2.0, BOTTOM + 46.0, middle, self.x.label());
        let turned = format!(r#"{middle} transform="rotate(-90)""#);
        svg.text(-(TOP + BOTTOM) / 2.0, 24.0, &turned, self.y.label());
    }
}

/// Each line's name stands near where it ends, in the order of the ends.
fn draw_lines(svg: &mut Svg, lines: &[Line], x: &Scale, y: &Scale) {
    let ends = lines.iter().enumerate();
    let ends = ends.filter_map(|(index, line)| Some((index, y.place(line.points.last()?.1))));
    let mut ends = Vec::from_iter(ends);
    ends.sort_by(|a, b| a.1.total_cmp(&b.1));
    let heights = spread(ends.iter().map(|end| end.1).collect());
    for ((index, _), height) in ends.into_iter().zip(heights) {
        let line = &lines[index];
        let (colour, marker) = (COLOURS[index % 7], MARKERS[index % 7]);
        let dashes = if line.is_peer { "6 4" } else { "none" };
        let stroke = format!(
            r#"fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}""#
        );
        let points = line.points.iter();
        let mut points =
            Vec::from_iter(points.map(|p| format!("{:.1},{:.1}", x.place(p.0), y.place(p.1))));
        svg.path(&format!("M{}", points.join("L")), &stroke);
        svg.path(&format!("M{},{height:.1}h32", RIGHT + 24.0), &stroke);
        points.push(format!("{},{height:.1}", RIGHT + 40.0));
        let markers = String::from_iter(points.iter().map(|point| format!("M{point}{marker}")));
        svg.path(&markers, &format!(r#"fill="{colour}""#));
        svg.text(RIGHT + 64.0, height + 4.0, "", &line.name);
    }
}

/// Moves sorted heights apart until no two labels overlap, and keeps them above the axis.
fn spread(mut heights: Vec<f64>) -> Vec<f64> {
    let mut free = TOP;
    for height in &mut heights {
        *height = height.max(free);
        free = *height + LABEL_SPACING;
    }
    let mut free = BOTTOM;
    for height in heights.iter_mut().rev() {
        *height = height.min(free);
        free = *height - LABEL_SPACING;
    }
    heights
}

struct Svg(String);

impl Svg {
    fn text(&mut self, x: f64, y: f64, style: &str, text: &str) {
        let text = escape(text);
        _ = writeln!(
            self.0,
            r#"<text x="{x:.1}" y="{y:.1}" {style}>{text}</text>"#
        );
    }

    fn path(&mut self, steps: &str, style: &str) {
        _ = writeln!(self.0, r#"<path d="{steps}" {style}/>"#);
    }
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_end_on_round_numbers_that_cover_the_values() {
        let ticks = |axis: Axis| axis.fit([3.0, 42.0].into_iter(), (0.0, 1.0)).ticks;
        assert_eq!(ticks(Axis::Log("")), [2.0, 5.0, 10.0, 20.0, 50.0]);
        assert_eq!(ticks(Axis::Linear("")), [0.0, 10.0, 20.0, 30.0, 40.0, 50.0]);
    }

    #[test]
    fn labels_do_not_overlap() {
        let heights = spread(vec![100.0, 100.0, BOTTOM, BOTTOM]);
        assert_eq!(heights, [100.0, 119.0, BOTTOM - 19.0, BOTTOM]);
    }

    #[test]
    fn missing_and_lone_points_leave_no_bad_number() {
        for points in [vec![], vec![(1.0, 0.0)], vec![(0.0, 1.0), (2.0, f64::NAN)]] {
            let plot = Plot {
                title: "a < b",
                subtitle: String::new(),
                x: Axis::Log("x"),
                y: Axis::Linear("y"),
                lines: vec![Line {
                    name: "line".into(),
                    is_peer: false,
                    points,
                }],
            };
            let svg = plot.to_svg();
            assert!(!svg.contains("NaN") && !svg.contains("inf") && svg.contains("a &lt; b"));
        }
    }
}

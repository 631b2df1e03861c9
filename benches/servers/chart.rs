//! Lines through measured points, saved as CSV and as SVG.

use std::fmt::Write;
use std::ops::Range;
use std::path::Path;

use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

/// They stay distinct to readers who are colour-blind.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(90, 90, 90),
    RGBColor(204, 121, 167),
];

type Point = (f64, f64);

#[derive(Default)]
pub struct Chart {
    name: &'static str,
    labels: [&'static str; 2],
    is_log: [bool; 2],
    lines: Vec<(String, Vec<Point>)>,
}

impl Chart {
    pub fn new(name: &'static str, x: &'static str, y: &'static str) -> Chart {
        Chart { name, labels: [x, y], ..Chart::default() }
    }

    pub fn log_x(self) -> Chart {
        Chart { is_log: [true, false], ..self }
    }

    pub fn log_y(self) -> Chart {
        Chart { is_log: [false, true], ..self }
    }

    pub fn add(&mut self, x: f64, points: impl Iterator<Item = (String, f64)>) {
        for (line, y) in points {
            match self.lines.iter_mut().find(|(name, _)| *name == line) {
                Some((_, points)) => points.push((x, y)),
                None => self.lines.push((line, vec![(x, y)])),
            }
        }
    }

    pub fn save(&self, directory: &Path) {
        let mut data = format!("line,{:?},{:?}\n", self.labels[0], self.labels[1]);
        for (name, points) in &self.lines {
            points.iter().for_each(|(x, y)| writeln!(data, "{name:?},{x:.2},{y:.2}").unwrap());
        }
        let path = directory.join(self.name);
        std::fs::write(path.with_extension("csv"), data).unwrap();

        // The top is left clear for the legend.
        let (x, y, path) = (self.span(|it| it.0), self.span(|it| it.1), path.with_extension("svg"));
        let (plain_x, plain_y) = (0.0..x.end * 1.05, 0.0..y.end * 1.4);
        match self.is_log {
            [true, _] => self.draw(&path, (x.start * 0.8..x.end * 1.25).log_scale(), plain_y),
            [_, true] => self.draw(&path, plain_x, (y.start * 0.5..y.end * 10.0).log_scale()),
            _ => self.draw(&path, plain_x, plain_y),
        }
    }

    fn span(&self, of: fn(&Point) -> f64) -> Range<f64> {
        let all = || self.lines.iter().flat_map(|(_, points)| points).map(of);
        all().fold(f64::MAX, f64::min).max(0.01)..all().fold(0.01, f64::max)
    }

    fn draw<X, Y>(&self, path: &Path, x: X, y: Y)
    where
        X: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
        Y: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
    {
        let (area, font) =
            (SVGBackend::new(path, (640, 380)).into_drawing_area(), ("sans-serif", 16));
        area.fill(&WHITE).unwrap();
        let mut frame = ChartBuilder::on(&area);
        frame.margin(16).x_label_area_size(44).y_label_area_size(68);
        let mut plot = frame.build_cartesian_2d(x, y).unwrap();
        let whole = |value: &f64| format!("{value:.0}");
        (plot.configure_mesh().max_light_lines(0).bold_line_style(RGBColor(225, 225, 225)))
            .x_desc(self.labels[0])
            .y_desc(self.labels[1])
            .x_label_formatter(&whole)
            .y_label_formatter(&whole)
            .label_style(font)
            .draw()
            .unwrap();
        for ((name, points), colour) in self.lines.iter().zip(COLOURS) {
            let style = colour.filled().stroke_width(2);
            let line = plot.draw_series(LineSeries::new(points.clone(), style).point_size(3));
            let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
            line.unwrap().label(name).legend(key);
        }
        let mut legend = plot.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).label_font(font).draw().unwrap();
        area.present().unwrap();
    }
}

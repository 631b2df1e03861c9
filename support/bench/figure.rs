//! Reducing samples to a figure.

use std::fmt;

/// In nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Figure {
    pub p50: f64,
    pub p99: f64,
}

impl Figure {
    /// Clocks may step by 10 ns, so below a microsecond the p50 is the interquartile mean.
    pub fn of(mut samples: Vec<f64>) -> Figure {
        samples.sort_by(f64::total_cmp);
        let count = samples.len();
        let (median, middle) = (samples[count / 2], &samples[count / 4..count - count / 4]);
        let mean = middle.iter().sum::<f64>() / middle.len() as f64;
        Figure { p50: if median < 1000.0 { mean } else { median }, p99: samples[count * 99 / 100] }
    }
}

pub(super) fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

pub fn show_nanos(nanos: f64) -> String {
    let (value, unit) = match nanos {
        ..1e3 => (nanos, "ns"),
        ..1e6 => (nanos / 1e3, "µs"),
        _ => (nanos / 1e6, "ms"),
    };
    format!("{value:.*} {unit}", usize::from(value < 99.95))
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.p50 == self.p99 {
            return f.write_str(&show_nanos(self.p50));
        }
        write!(f, "{} / {}", show_nanos(self.p50), show_nanos(self.p99))
    }
}

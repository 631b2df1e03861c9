//! Divides cores among classes or stages, moving as few as possible.

/// Divides `total` in proportion to `weights`. Every weight above zero gets one before any gets
/// two, and if there are too few for that, earlier weights come first.
pub(crate) fn apportion(weights: &[f64], total: usize) -> Vec<usize> {
    let mut counts = vec![0; weights.len()];
    let sum: f64 = weights.iter().sum();
    for _ in 0..total {
        let claim = |at: usize| match counts[at] {
            0 => f64::INFINITY,
            count => weights[at] / sum * total as f64 - count as f64,
        };
        let claimants = (0..weights.len()).rev().filter(|&at| weights[at] > 0.0);
        let Some(next) = claimants.max_by(|&a, &b| claim(a).total_cmp(&claim(b))) else { break };
        counts[next] += 1;
    }
    counts
}

/// Updates `holdings` so that each has its entry in `counts` of the `units`, and no unit is held
/// twice. Each keeps as many of its current units as it can.
pub(crate) fn reassign<U: Copy + Eq>(holdings: &mut [Vec<U>], counts: &[usize], units: &[U]) {
    let mut free = units.to_vec();
    for (held, &count) in holdings.iter_mut().zip(counts) {
        held.retain(|unit| free.contains(unit));
        held.truncate(count);
        free.retain(|unit| !held.contains(unit));
    }
    for (held, &count) in holdings.iter_mut().zip(counts) {
        held.extend(free.drain(..(count - held.len()).min(free.len())));
    }
}

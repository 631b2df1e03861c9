//! A table that reads well in a terminal and is valid Markdown.

use std::fmt;

use super::is_quick;

/// Each row has a name, a cell for each contender, a result and a target.
pub struct Table {
    /// The titles of the names and of the ratios.
    titles: [&'static str; 2],
    columns: Vec<&'static str>,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(columns: &[&'static str]) -> Table {
        Table { titles: ["p50 / p99", "ratio of p50"], columns: columns.to_vec(), rows: Vec::new() }
    }

    /// For rows that each hold one figure.
    pub fn of_medians(columns: &[&'static str]) -> Table {
        Table { titles: ["median round", "ratio"], ..Table::new(columns) }
    }

    /// `target` is its description and whether it was met.
    pub fn row(
        &mut self,
        name: &str,
        cells: &[(&str, String)],
        ratio: String,
        target: Option<(String, bool)>,
    ) {
        let cell =
            |column| cells.iter().find(|(name, _)| name == column).map(|(_, text)| text.clone());
        let verdict = |(text, is_met): (String, bool)| match (is_quick(), is_met) {
            (true, _) => text,
            (false, true) => format!("{text}: met"),
            (false, false) => format!("{text}: MISSED"),
        };
        let mut row = vec![name.to_owned()];
        row.extend(self.columns.iter().map(|column| cell(column).unwrap_or_default()));
        row.extend([ratio, target.map(verdict).unwrap_or_default()]);
        self.rows.push(row);
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [names, ratios] = &self.titles;
        let titles = [names].into_iter().chain(&self.columns).chain([ratios, &"target"]);
        let header: Vec<_> = titles.map(|&title| title.to_owned()).collect();
        let width = |column: usize| {
            self.rows.iter().chain([&header]).map(|row| row[column].chars().count()).max()
        };
        let widths: Vec<_> = (0..header.len()).filter_map(width).collect();
        let rule: Vec<_> = widths.iter().map(|&width| "-".repeat(width)).collect();
        for row in [&header, &rule].into_iter().chain(&self.rows) {
            row.iter().zip(&widths).try_for_each(|(cell, width)| write!(f, "| {cell:width$} "))?;
            writeln!(f, "|")?;
        }
        if is_quick() {
            writeln!(f, "This was a quick run, which checks only that the benchmark works.")?;
        }
        Ok(())
    }
}

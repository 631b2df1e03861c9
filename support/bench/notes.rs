//! Figures that a measurement yields beside its samples.

use std::cell::RefCell;
use std::collections::BTreeMap;

use super::Table;
use super::figure::median;

type Columns = BTreeMap<&'static str, Vec<f64>>;

/// One such figure, for each row and contender.
pub struct Notes {
    subject: &'static str,
    show: fn(f64) -> String,
    rows: RefCell<BTreeMap<&'static str, Columns>>,
}

impl Notes {
    pub fn new(subject: &'static str, show: fn(f64) -> String) -> Notes {
        Notes { subject, show, rows: RefCell::default() }
    }

    pub fn add(&self, row: &'static str, column: &'static str, figure: f64) {
        self.rows.borrow_mut().entry(row).or_default().entry(column).or_default().push(figure);
    }

    /// Gives the median rounds.
    pub fn report(&self, table: &mut Table) {
        for (row, columns) in self.rows.take() {
            let cell = |(column, rounds): (_, Vec<f64>)| {
                Some((column, (self.show)(median(rounds.into_iter())?)))
            };
            let cells: Vec<_> = columns.into_iter().filter_map(cell).collect();
            table.row(&format!("{row}: {}", self.subject), &cells, String::new(), None);
        }
    }
}

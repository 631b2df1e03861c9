//! Prometheus's text format, for the daemon's metrics and the runtime's.

use std::fmt::{self, Display, Write};

/// Writes the samples that share a name.
pub struct Family<'a> {
    page: &'a mut dyn Write,
    name: String,
}

impl<'a> Family<'a> {
    /// Writes its heading. `kind` is `gauge`, `counter` or `histogram`.
    pub fn begin(
        page: &'a mut dyn Write,
        name: String,
        kind: &str,
        help: &str,
    ) -> Result<Self, fmt::Error> {
        writeln!(page, "# HELP {name} {help}.\n# TYPE {name} {kind}")?;
        Ok(Family { page, name })
    }

    /// Writes a sample. Only a histogram's have a `suffix`.
    pub fn sample(
        &mut self,
        suffix: &str,
        labels: &[(&str, &dyn Display)],
        value: impl Display,
    ) -> fmt::Result {
        write!(self.page, "{}{suffix}", self.name)?;
        for (at, (name, text)) in labels.iter().enumerate() {
            let text =
                text.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            write!(self.page, "{}{name}=\"{text}\"", if at == 0 { '{' } else { ',' })?;
        }
        writeln!(self.page, "{} {value}", if labels.is_empty() { "" } else { "}" })
    }
}

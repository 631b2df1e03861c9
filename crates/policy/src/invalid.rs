//! The error for a setting that cannot be used.

use std::fmt;

/// A setting, the value that it was given, and what is wrong with that value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidSetting(Box<Details>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Details {
    setting: String,
    value: String,
    reason: String,
}

impl InvalidSetting {
    /// Creates an error that displays as "invalid `setting` = `value`: `reason`".
    pub fn new(setting: &str, value: impl fmt::Display, reason: impl fmt::Display) -> Self {
        let (value, reason) = (value.to_string(), reason.to_string());
        Self(Box::new(Details { setting: setting.to_owned(), value, reason }))
    }

    /// The name of the builder method or environment variable.
    pub fn setting(&self) -> &str {
        &self.0.setting
    }
}

impl fmt::Display for InvalidSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "invalid {} = {}: {}", self.0.setting, self.0.value, self.0.reason)
    }
}

impl std::error::Error for InvalidSetting {}

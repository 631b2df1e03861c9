//! Reads settings as people type them. Flags, variables and C's options all come here, so they agree.

use std::env;
use std::ffi::OsStr;
use std::num::NonZero;
use std::path::PathBuf;

use crate::Priority;

/// Whether a file, a unit or an editor may have left this beside a value.
pub(crate) fn is_padding(character: char) -> bool {
    character.is_whitespace() || "\"'\u{201c}\u{201d}\u{2018}\u{2019}\u{feff}".contains(character)
}

/// The value without the spaces and quotes around it, or a comma after it.
pub fn trim(text: &str) -> &str {
    text.trim_start_matches(is_padding).trim_end_matches(|it| is_padding(it) || it == ',')
}

/// An environment variable's value, unless that is blank.
pub fn variable(name: &str) -> Option<String> {
    Some(trim(&env::var_os(name)?.to_string_lossy()).to_owned()).filter(|it| !it.is_empty())
}

/// A number of cores, which is rounded up. `all` is as many as this process may use.
pub fn cores(text: &str) -> Result<usize, &'static str> {
    let text = trim(text).to_lowercase();
    if text == "all" {
        return Ok(std::thread::available_parallelism().map_or(1, NonZero::get));
    }
    let (number, unit) = text.strip_suffix('m').map_or((&*text, 1.0), |number| (number, 1000.0));
    match number.trim_end().parse::<f64>() {
        Ok(number) if number.is_finite() && number >= 0.0 => Ok((number / unit).ceil() as usize),
        _ => Err("it must be a number of cores, such as 2, 1.5, 500m or all"),
    }
}

/// A priority's level or name.
pub fn priority(text: &str) -> Result<Priority, &'static str> {
    let level = match &*trim(text).to_lowercase() {
        "highest" => Some(0),
        "high" => Some(2),
        "normal" | "default" => Some(4),
        "low" => Some(6),
        "lowest" => Some(7),
        number => number.parse().ok(),
    };
    level
        .and_then(Priority::new)
        .ok_or("it must be from 0, the highest, to 7, or high, normal or low")
}

/// A path, which may start with `~`. A socket's may be given as a `unix:` address.
pub fn path(text: &OsStr) -> PathBuf {
    let Some(text) = text.to_str().map(trim) else { return text.into() };
    let address = text.split_once(':').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("unix"));
    let path =
        PathBuf::from(address.map_or(text, |(_, rest)| rest.strip_prefix("//").unwrap_or(rest)));
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_typed_form_gives_what_the_clean_one_does() {
        for typed in ["2", " 2\r", "2,", "+2", "1.5", "2000m", "1001M", "\"2\"", "\u{feff}'2' ,"] {
            assert_eq!(cores(typed), Ok(2), "{typed:?}");
        }
        assert_eq!(cores("All"), Ok(std::thread::available_parallelism().unwrap().get()));
        assert!(["", "-1", "two", "inf", "NaN", "1,5"].iter().all(|typed| cores(typed).is_err()));
        assert!(["High", " 2,", "\"HIGH\""].iter().all(|it| priority(it).ok() == Priority::new(2)));
        assert!(priority("8").is_err());
        for typed in
            ["/a b/s", "/a b/s \r", "\u{201c}/a b/s\u{201d}", "unix:/a b/s", "UNIX:///a b/s"]
        {
            assert_eq!(path(typed.as_ref()).as_os_str(), "/a b/s", "{typed:?}");
        }
        assert_eq!(path("'~/s'".as_ref()), env::home_dir().unwrap().join("s"));
    }
}

//! Works out the minimum and maximum numbers of cores from the builder, the environment and the
//! machine.

use arachne_arbiter::internal::settings;
use arachne_policy::InvalidSetting;

/// The cap on both limits. Each core may need two workers, and a process can have only 4,096
/// workers.
const MOST_CORES: usize = 2048;

/// A configured number, and the name of the setting or environment variable that it came from, for
/// error messages.
#[derive(Clone, Copy)]
pub(super) struct ConfiguredValue {
    name: &'static str,
    pub(super) value: usize,
}

impl ConfiguredValue {
    /// Takes the value set in code, or else reads the environment variable. An empty variable
    /// counts as unset.
    pub(super) fn from(
        setting: &'static str,
        in_code: Option<usize>,
        variable: &'static str,
    ) -> Result<Option<ConfiguredValue>, InvalidSetting> {
        if let Some(value) = in_code {
            return Ok(Some(ConfiguredValue { name: setting, value }));
        }
        let cores = read_variable(variable, settings::cores)?;
        Ok(cores.map(|value| ConfiguredValue { name: variable, value }))
    }

    /// Lowers a minimum to the cores that can be had. One above `max` is left, to be refused.
    pub(super) fn at_most(self, grantable: usize, max: Option<ConfiguredValue>) -> ConfiguredValue {
        if self.value <= grantable || max.is_some_and(|max| self.value > max.value) {
            return self;
        }
        tracing::warn!(
            "the minimum of {} cores is lowered to {grantable}, which is all that the CPU affinity mask \
             and cgroup quota allow",
            self.value
        );
        ConfiguredValue { value: grantable, ..self }
    }

    pub(super) fn invalid(self, reason: String) -> InvalidSetting {
        InvalidSetting::new(self.name, self.value, reason)
    }
}

pub(super) fn read_variable<T>(
    name: &'static str,
    parse: fn(&str) -> Result<T, &'static str>,
) -> Result<Option<T>, InvalidSetting> {
    let read = |text: String| {
        parse(&text).map_err(|why| InvalidSetting::new(name, format!("{text:?}"), why))
    };
    settings::variable(name).map(read).transpose()
}

/// Checks the configured limits, and returns the minimum and maximum numbers of cores. `grantable`
/// is the most cores that the source can grant now. It exceeds `cpus` only with oversubscription,
/// when it is unbounded.
pub(super) fn resolve(
    min: Option<ConfiguredValue>,
    max: Option<ConfiguredValue>,
    cpus: usize,
    grantable: usize,
) -> Result<(usize, usize), InvalidSetting> {
    let least = min.map_or(0, |min| min.value);
    match (min, max) {
        (_, Some(max)) if max.value == 0 => Err(max.invalid("it must be at least 1".to_owned())),
        (Some(min), Some(max)) if min.value > max.value => {
            Err(min.invalid(format!("it is above {} = {}", max.name, max.value)))
        }
        (Some(min), _) if min.value > grantable.min(MOST_CORES) => {
            let most = grantable.min(MOST_CORES);
            Err(min.invalid(format!("the CPU affinity mask and cgroup quota allow only {most}")))
        }
        _ if grantable > cpus => {
            Ok((least, max.map_or(cpus.max(least), |max| max.value.min(MOST_CORES))))
        }
        _ => Ok((least, max.map_or(cpus, |max| max.value.min(cpus)))),
    }
}

/// The limit that tokio's own environment variable sets on its workers.
#[cfg(feature = "tokio")]
pub(super) fn tokio_workers() -> Result<usize, InvalidSetting> {
    match ConfiguredValue::from("", None, "TOKIO_WORKER_THREADS")? {
        Some(set) if set.value == 0 => Err(set.invalid("it must be at least 1".to_owned())),
        set => Ok(set.map_or(usize::MAX, |set| set.value)),
    }
}

//! Whether and how a runtime uses the arbiter daemon.

use std::sync::Arc;

use arachne_arbiter::internal::{Session, settings};
use arachne_arbiter::{Options, Priority};
use arachne_policy::InvalidSetting;

use super::limits::read_variable;
use crate::Error;
use crate::sys::affinity::CpuMask;

/// Whether a runtime gets its cores from the `arachne-arbiter` daemon.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum UseArbiter {
    /// Uses the daemon whenever one is running, even if it starts after the runtime.
    #[default]
    IfRunning,
    /// Building the runtime fails unless the daemon answers.
    Required,
    /// Cores come from the process's own CPUs.
    Never,
}

pub(super) fn resolve_priority(in_code: Option<u8>) -> Result<Priority, InvalidSetting> {
    let Some(level) = in_code else {
        return Ok(
            read_variable("ARACHNE_PRIORITY", settings::priority)?.unwrap_or(Priority::DEFAULT)
        );
    };
    Priority::new(level).ok_or_else(|| {
        InvalidSetting::new("priority", level, "it must be from 0, the highest, to 7")
    })
}

impl UseArbiter {
    pub(super) fn connect(
        self,
        options: &Options,
        cpus: &CpuMask,
    ) -> Result<Option<Arc<Session>>, Error> {
        if self == UseArbiter::Never {
            return Ok(None);
        }
        let session = Session::connect(options, cpus.cpus().into_iter().collect());
        self.tolerate(session.map(Arc::new))
    }

    /// Passes on an error from the daemon only if the daemon is required. Otherwise logs it and
    /// returns `None`, so that the runtime uses the process's own CPUs.
    pub(super) fn tolerate<T>(
        self,
        result: Result<T, arachne_arbiter::Error>,
    ) -> Result<Option<T>, Error> {
        match result {
            Ok(value) => return Ok(Some(value)),
            Err(error) if self == UseArbiter::Required => return Err(Error::Arbiter(error.into())),
            Err(error) if error.is_no_daemon() => {
                tracing::info!(%error, "using embedded cores until an arbiter starts")
            }
            Err(error) => tracing::warn!(%error, "using embedded cores"),
        }
        Ok(None)
    }
}

//! What a request can ask about its own standing: its priority, and whether it should be served.

use std::{fmt, io};

use arachne_policy::Priority;

use crate::context::current;
use crate::ops::admission;

/// Says whether to serve the request that the caller is starting. A thread, a task or an OS thread may
/// call it, and it never blocks.
///
/// ```
/// fn handle(request: &str) -> String {
///     match arachne::admit() {
///         Ok(()) => request.to_uppercase(),
///         Err(overloaded) => overloaded.to_string(),
///     }
/// }
/// let runtime = arachne::Runtime::builder().shed_above(std::time::Duration::from_millis(5)).build()?;
/// assert_eq!(runtime.run(|| handle("web")), "WEB");
/// # Ok::<(), arachne::Error>(())
/// ```
///
/// # Errors
/// Only if the runtime was built with [`shed_above`](crate::RuntimeBuilder::shed_above), and is
/// overloaded. The caller should then answer as cheaply as it can.
pub fn admit() -> Result<(), Overloaded> {
    if admission::admit() { Ok(()) } else { Err(Overloaded(())) }
}

/// The priority of the calling thread or task, which what it spawns will inherit.
pub fn current_priority() -> Priority {
    current::priority().level().into()
}

/// [`admit`] has refused a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overloaded(());

impl fmt::Display for Overloaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the service is overloaded: requests are waiting longer than shed_above")
    }
}

impl std::error::Error for Overloaded {}

impl From<Overloaded> for io::Error {
    fn from(overloaded: Overloaded) -> io::Error {
        io::Error::new(io::ErrorKind::ResourceBusy, overloaded)
    }
}

//! Resolving host names to socket addresses without blocking a worker.

use std::io::{self, ErrorKind};
use std::net::{self, IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};
use std::vec;

use crate::ops::budget;
use crate::ops::wait::BlockingScope;
use crate::thread::{Pool, offload, run_or_leave};

/// A value that can be resolved to socket addresses. It is implemented for the same types as
/// [`std::net::ToSocketAddrs`].
///
/// A host name is looked up on the blocking pool, and a caller that is cancelled leaves the lookup behind. A literal address needs no lookup.
pub trait ToSocketAddrs: Sealed {}

pub trait Sealed {
    #[doc(hidden)]
    fn target(&self) -> Target;
}

/// An owned copy of a [`ToSocketAddrs`] value, which can be sent to the blocking pool.
#[derive(Clone)]
pub enum Target {
    /// Literal addresses, which need no lookup.
    Known(Vec<SocketAddr>),
    NameAndPort(String, u16),
    /// A string of the form `host:port`.
    Name(String),
}

impl Target {
    /// Calls the system's resolver, which blocks the kernel thread.
    fn resolve(self) -> io::Result<Vec<SocketAddr>> {
        use std::net::ToSocketAddrs;
        let (found, name) = match self {
            Target::Known(addresses) => return Ok(addresses),
            Target::NameAndPort(name, port) => ((name.as_str(), port).to_socket_addrs(), name),
            Target::Name(name) => (name.to_socket_addrs(), name),
        };
        let explain = |error: io::Error| io::Error::new(error.kind(), format!("{name:?}: {error}"));
        found.map(Iterator::collect).map_err(explain)
    }

    pub(super) fn look_up(self, blocking: BlockingScope) -> io::Result<Vec<SocketAddr>> {
        match self {
            Target::Known(addresses) => Ok(addresses),
            name => run_or_leave(Pool::Bounded, blocking, || name.resolve(), |_| {}),
        }
    }

    pub(super) async fn look_up_async(self) -> io::Result<Vec<SocketAddr>> {
        budget::consume().await;
        match self {
            Target::Known(addresses) => Ok(addresses),
            name => offload(|| name.resolve()).await,
        }
    }
}

/// Resolves a host and port, such as `"localhost:80"`, to socket addresses.
#[track_caller]
pub fn lookup_host(host: impl ToSocketAddrs) -> io::Result<vec::IntoIter<SocketAddr>> {
    let blocking = BlockingScope::enter("lookup_host");
    host.target().look_up(blocking).map(Vec::into_iter)
}

/// [`lookup_host`] as a future.
pub async fn lookup_host_async(host: impl ToSocketAddrs) -> io::Result<vec::IntoIter<SocketAddr>> {
    host.target().look_up_async().await.map(Vec::into_iter)
}

pub(super) fn no_address() -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, "there is no address to use")
}

/// Calls `attempt` on each address in order. Returns the first success, or else the last error.
pub(super) fn try_each<T>(
    addresses: Vec<SocketAddr>,
    mut attempt: impl FnMut(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    let mut failure = None;
    for address in addresses {
        match attempt(address) {
            Ok(value) => return Ok(value),
            Err(error) => failure = Some(error),
        }
    }
    Err(failure.unwrap_or_else(no_address))
}

/// Implements [`ToSocketAddrs`] for each listed type, with the given conversion to a [`Target`].
macro_rules! targets {
    ($($($type:ty),+ => |$it:ident| $target:expr;)*) => {$($(
        impl ToSocketAddrs for $type {}

        impl Sealed for $type {
            fn target(&self) -> Target {
                let $it = self;
                $target
            }
        }
    )+)*};
}

targets! {
    SocketAddr, SocketAddrV4, SocketAddrV6, (IpAddr, u16), (Ipv4Addr, u16), (Ipv6Addr, u16) =>
        |it| Target::Known(net::ToSocketAddrs::to_socket_addrs(it).into_iter().flatten().collect());
    [SocketAddr] => |it| Target::Known(it.to_vec());
    str, String => |it| it.parse().map_or_else(|_| Target::Name(it.to_string()), |one| Target::Known(vec![one]));
    (&str, u16), (String, u16) => |it| match it.0.parse::<IpAddr>() {
        Ok(address) => (address, it.1).target(),
        Err(_) => Target::NameAndPort(it.0.to_string(), it.1),
    };
}

impl<T: ToSocketAddrs + ?Sized> ToSocketAddrs for &T {}

impl<T: ToSocketAddrs + ?Sized> Sealed for &T {
    fn target(&self) -> Target {
        (**self).target()
    }
}

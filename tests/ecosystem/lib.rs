//! Arachne with real peers and libraries from the tokio ecosystem, on loopback.

#![cfg(any(test, doctest))]

#[cfg(test)]
mod attributes;
#[cfg(test)]
mod blocking_clients;
#[cfg(test)]
mod blocking_handlers;
#[cfg(test)]
mod budget;
#[cfg(test)]
mod channels;
#[cfg(test)]
mod hosting;
#[cfg(test)]
mod http;
#[cfg(test)]
mod libraries;
#[cfg(test)]
mod moved;
#[cfg(test)]
mod ordinary_crates;
#[cfg(test)]
mod ported;
#[cfg(test)]
mod promises;
#[cfg(test)]
mod server;
#[cfg(test)]
mod stalls;
#[cfg(test)]
mod states;
#[cfg(test)]
mod tls;

#[cfg(doctest)]
#[doc = include_str!("../../docs/tokio.md")]
struct ComingFromTokio;

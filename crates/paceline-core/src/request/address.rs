//! Normalises IP addresses, so that each client maps to one key value.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use compact_str::{CompactString, ToCompactString, format_compact};

/// Parses an IP address, with or without a port.
pub(crate) fn parse(text: &str) -> Option<IpAddr> {
    let text = text.trim();
    text.parse().ok().or_else(|| text.parse::<SocketAddr>().ok().map(|socket| socket.ip()))
}

/// Returns the key value for an address. An IPv6 subscriber controls a whole /64, so the /64 counts as one client.
pub(crate) fn key_value(address: IpAddr) -> CompactString {
    match address.to_canonical() {
        IpAddr::V4(address) => address.to_compact_string(),
        IpAddr::V6(address) => format_compact!("{}/64", Ipv6Addr::from_bits(address.to_bits() >> 64 << 64)),
    }
}

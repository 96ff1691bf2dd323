//! IP addresses as keys.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use compact_str::{CompactString, ToCompactString, format_compact};

/// An address, with or without a port.
pub(crate) fn parse(text: &str) -> Option<IpAddr> {
    let text = text.trim();
    text.parse().ok().or_else(|| text.parse::<SocketAddr>().ok().map(|socket| socket.ip()))
}

/// An IPv6 subscriber holds a whole /64, so that is one client.
pub(crate) fn key_value(address: IpAddr) -> CompactString {
    match address.to_canonical() {
        IpAddr::V4(address) => address.to_compact_string(),
        IpAddr::V6(address) => format_compact!("{}/64", Ipv6Addr::from_bits(address.to_bits() >> 64 << 64)),
    }
}
